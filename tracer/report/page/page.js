"use strict";

const FIRST_ROWS = { findings: 12, tools: 25 };
const UNITS = [["days", 86400, 2], ["h", 3600, 1], ["min", 60, 2], ["s", 1, 0]];

function span(seconds) {
  const [unit, size] = UNITS.find(([, size, from]) => seconds >= size * from);
  return `${(seconds / size).toFixed(1)} ${unit}`;
}

// Ages go by the reader's clock, since the page may be opened long after it was written.
function updateAges() {
  const written = Number(document.querySelector("#age time").dataset.at);
  const now = Math.max(written, Date.now() / 1000);
  for (const time of document.querySelectorAll("time[data-at]")) {
    time.textContent = `${span(Math.max(1, now - time.dataset.at)).replace(" ", "\u00a0")} ago`;
  }
  const outdated = document.getElementById("outdated");
  document.getElementById("age").hidden = false;
  document.getElementById("page-age").textContent = span(now - written);
  outdated.hidden = now < Number(outdated.dataset.from);
  if (!outdated.hidden) {
    document.body.classList.add("old");
    for (const time of document.querySelectorAll(".then")) time.textContent = `${span(now - written)} ago`;
  }
}

// A run's dump is in the page once, and is copied into a finding when that is first opened.
function showDump(event) {
  const link = event.target.querySelector(":scope > .to-dump");
  if (link) {
    const dump = document.querySelector(link.hash).cloneNode(true);
    dump.removeAttribute("id");
    link.replaceWith(dump);
  }
}

// Gives a section's rows their search box, filter and "Show all" button.
// Returns the function that applies them.
function makeSearchable(section, selector, textOf) {
  const filter = section.querySelector(".filter");
  const search = filter.querySelector("[type=search]");
  const rest = section.querySelector(".rest");
  const more = rest.querySelector("button");
  const rows = () => [...section.querySelectorAll(selector)];
  const texts = new Map(rows().map((row) => [row, textOf(row).toLowerCase()]));
  let most = FIRST_ROWS[section.id];

  function apply() {
    // A star also parts words, so that a family such as mesh-voice-* can be pasted in.
    const words = search.value.toLowerCase().split(/[\s*]+/);
    const tag = filter.querySelector(":checked").value;
    let [found, matches] = [0, 0];
    for (const row of rows()) {
      const hasWords = words.every((word) => texts.get(row).includes(word));
      const isMatch = hasWords && (tag === "all" || row.dataset.tags.split(" ").includes(tag));
      found += hasWords;
      matches += isMatch;
      row.hidden = !isMatch || matches > most;
    }
    for (const group of section.querySelectorAll(".cause")) {
      group.hidden = !group.querySelector(".finding:not([hidden])");
    }
    const total = matches.toLocaleString("en");
    more.hidden = matches <= most;
    const others = words.some(Boolean) && found > matches ? `; the filter hides ${found - matches}` : "";
    rest.querySelector("output").textContent = `${more.hidden ? "" : `${most} of `}${total} shown${others}`;
  }

  more.addEventListener("click", () => {
    most = Infinity;
    const hidden = rows().filter((row) => row.hidden);
    apply();
    // The button has gone, so the keyboard carries on from the first row that it added.
    const next = hidden.find((row) => !row.hidden);
    next.tabIndex = -1;
    next.focus();
  });
  filter.addEventListener("input", ({ target }) => {
    // A search is for any row, whatever filter an earlier link or choice left on.
    if (target === search && search.value) filter.querySelector("[value=all]").checked = true;
    apply();
  });
  for (const link of document.querySelectorAll(`a[href="#${section.id}"][data-show]`)) {
    link.addEventListener("click", () => {
      search.value = "";
      filter.querySelector(`[value="${link.dataset.show}"]`).checked = true;
      apply();
    });
  }
  // Going back to the page restores the controls, without an `input` event.
  window.addEventListener("pageshow", apply);
  filter.hidden = rest.hidden = false;
  apply();
  return apply;
}

function makeSortable(table, afterSort) {
  table.tHead.addEventListener("click", ({ target }) => {
    const key = target.dataset.key;
    if (!key) return;
    // The first click puts the costliest first, so that column's keys are negated.
    const [first, second] = key === "cost" ? ["descending", "ascending"] : ["ascending", "descending"];
    const header = target.parentElement;
    const sign = header.getAttribute("aria-sort") === first ? -1 : 1;
    table.querySelector("[aria-sort]").removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? first : second);
    const [body] = table.tBodies;
    const order = (a, b) => sign * (a.dataset[key] - b.dataset[key]) || a.dataset.name - b.dataset.name;
    const sorted = [...body.rows].sort(order);
    body.replaceChildren();
    for (const row of sorted) body.append(row);
    afterSort();
  });
}

updateAges();
setInterval(updateAges, 60_000);

const findings = document.getElementById("findings");
if (findings.querySelector(".filter")) {
  makeSearchable(findings, ".finding", (row) => row.querySelector("summary").textContent);
  // `toggle` does not bubble, so it is caught on its way down.
  findings.addEventListener("toggle", showDump, true);
}

const tools = document.getElementById("tools");
const toolWords = document.getElementById("tool-words");
const filterTools = makeSearchable(tools, "tbody tr", (row) => row.textContent);
makeSortable(tools.querySelector("table"), filterTools);

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("[type=search]");
  if (event.key === "/" && !isTyping && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    toolWords.focus({ preventScroll: true });
    toolWords.select();
    tools.scrollIntoView();
  }
});
