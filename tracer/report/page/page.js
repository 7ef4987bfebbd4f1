"use strict";

const filter = document.getElementById("filter");

// A run's dump is in the page once, and is copied into a finding when that is first opened.
function showDump(event) {
  const link = event.target.querySelector(":scope > .to-dump");
  if (link) {
    const dump = document.querySelector(link.hash).cloneNode(true);
    dump.removeAttribute("id");
    link.replaceWith(dump);
  }
}

function searchable(group) {
  const author = group.querySelector(".author").textContent;
  return [...group.querySelectorAll(".finding")].map((row) => ({
    row,
    text: `${author} ${row.querySelector("summary").textContent}`.toLowerCase(),
  }));
}

function applyFilter(groups) {
  const words = document.getElementById("words").value.toLowerCase().split(/\s+/);
  const state = filter.querySelector(":checked").value;
  let shown = 0;
  for (const { group, entries } of groups) {
    const before = shown;
    for (const { row, text } of entries) {
      const isInState = state === "all" || row.dataset.state === state;
      row.hidden = !(isInState && words.every((word) => text.includes(word)));
      shown += !row.hidden;
    }
    group.hidden = shown === before;
  }
  document.getElementById("shown").textContent = `${shown.toLocaleString("en")} shown`;
}

if (filter) {
  const groups = [...document.querySelectorAll(".cause")].map((group) => ({
    group,
    entries: searchable(group),
  }));
  // `toggle` does not bubble, so it is caught on its way down.
  document.getElementById("findings").addEventListener("toggle", showDump, true);
  filter.addEventListener("input", () => applyFilter(groups));
  // Going back to the page restores the controls, without an `input` event.
  window.addEventListener("pageshow", () => applyFilter(groups));
  filter.hidden = false;
}
