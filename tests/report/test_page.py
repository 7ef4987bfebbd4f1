"""The HTML page: its geometry, its text, and how it behaves in a browser."""

import os
import re
import stat
from collections import Counter
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from scheduler.state import Ledger, ToolRecord
from tests.report.real import BROKEN_WORDS, OPEN_ALL
from tests.report.simulated import (
    HOSTILE,
    HOSTILE_SHOWN,
    NAMES,
    a_pass,
    began,
    busy_box,
    forge,
    history,
    hostile_box,
    overview,
)
from tracer.report.page.charts import draw_windows
from tracer.report.page.render import render_page
from tracer.store.entries import FindingState, Snapshot
from tracer.views.activity import pass_view

TEN = [b"mesh-%c" % letter for letter in b"bdfhjlnprt"]
BOXES = {
    "no tools": lambda: (overview([], Snapshot(passes=[a_pass(0, b"a", b"b")])), {}),
    "empty store": lambda: (overview(), {}),
    "one pass": lambda: (overview(TEN, history(1, TEN)), {}),
    "busy": busy_box,
    "hostile": hostile_box,
}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.attributes, self.pieces = source, [], [], []
        self.feed(source)
        self.text = " ".join("".join(self.pieces).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        if self.cdata_elem is None:
            self.pieces.append(data)


def page_of(view, runs):
    return Page(render_page(replace(view, load_run=runs.get)))


def assert_inert(page):
    assert not {"img", "mark"} & set(page.tags)
    assert page.tags.count("script") == page.tags.count("style") == 1
    assert not re.search("[\x00-\x09\x0b-\x1f\u202e]", page.source)


def picture(*passes, **stored):
    return draw_windows(overview(TEN, Snapshot(passes=list(passes), **stored)))


def tenths(bars):
    return [(round(bar.x * 10), round((bar.x + bar.width) * 10)) for bar in bars]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    for name, box_of in BOXES.items():
        view, runs = box_of()
        (folder / f"{name}.html").write_text(page_of(view, runs).source, "utf-8")
    return {name: folder / f"{name}.html" for name in BOXES}


@pytest.fixture(scope="module")
def pages(files):
    return {name: Page(path.read_text("utf-8")) for name, path in files.items()}


@pytest.mark.parametrize(
    ("first", "last", "wrapped", "expected"),
    [
        pytest.param(b"mesh-d", b"mesh-h", False, [(1, 4)], id="inside"),
        pytest.param(b"mesh-d", b"mesh-d", False, [(1, 2)], id="one tool"),
        pytest.param(b"mesh-r", b"mesh-d", False, [(8, 10), (0, 2)], id="past the end"),
        pytest.param(b"mesh-c", b"mesh-i", False, [(1, 4)], id="both ends have left"),
        pytest.param(b"mesh-e2", b"mesh-e1", False, [(2, 10), (0, 2)], id="round to a gone name"),
        pytest.param(b"mesh-d", b"mesh-h", True, [(0, 10)], id="covered the corpus"),
        pytest.param(None, None, False, [], id="only retries"),
    ],
)
def test_a_window_spans_the_tools_between_its_ends(first, last, wrapped, expected):
    [day] = picture(a_pass(0, first, last, wrapped)).days
    assert tenths(day.windows[0].bars) == expected


def test_each_day_has_a_row_with_or_without_passes():
    ends = b"mesh-b", b"mesh-d"
    drawn = picture(a_pass(3, *ends), a_pass(1, *ends, closed=False), a_pass(1, *ends))
    endings = [[window.ending for window in day.windows] for day in drawn.days]
    assert endings == [["closed"], [], ["killed", "closed"], []]


def test_the_picture_ends_today_and_holds_thirty_days():
    drawn = picture(*(a_pass(ago, b"mesh-b", b"mesh-d") for ago in (30, 29, -5)))
    assert [len(day.windows) for day in drawn.days] == [1, *[0] * 28, 1]


def test_a_running_pass_is_not_called_killed():
    view = overview(TEN, Snapshot(passes=[a_pass(0, b"mesh-b", b"mesh-d", closed=False)]))
    assert "KILLED" in page_of(view, {}).text
    running = page_of(replace(view, passes=[pass_view(view.passes[0].stored, lock_holder=1)]), {})
    assert "KILLED" not in running.text
    assert "running as pid 1" in running.text


def test_the_band_goes_by_results_and_not_by_windows():
    records = {name: ToolRecord("0", swept_at=began(0), lap=2) for name in TEN[:6]}
    records[TEN[2]] = ToolRecord("0", swept_at=began(40), lap=2)
    records[TEN[6]] = ToolRecord("0", swept_at=began(1), lap=1)
    drawn = picture(a_pass(1, TEN[0], TEN[-1]), records=records, ledger=Ledger(lap=2))
    assert tenths(each.bar for each in drawn.unreached) == [(2, 3), (7, 10)]


def test_a_label_names_the_tool_at_its_tick():
    drawn = draw_windows(overview(NAMES[:24], Snapshot(passes=[a_pass(0, None, None)])))
    assert [b"mesh-" + label for label in drawn.labels] == NAMES[:24:2]


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("no tools", "The corpus is empty."),
        ("empty store", "Warning: no pass has run yet"),
        ("one pass", "Every tool had a result today."),
        ("one pass", "Every tool was reached in one pass."),
        ("busy", "Lap 1 has 142 tools to go"),
        ("one pass", "That rests on only a few passes."),
        ("busy", "Open findings 5 1 accepted, 1 closed"),
        ("busy", "The widest gap is 141 tools, from mesh-job-send to mesh-node-send."),
        ("busy", "Least: mesh-agent-* (0 of 20)"),
        ("busy", "1 tool in quarantine"),
        ("busy", "1 service looks alive only through tests"),
        ("busy", "/mesh-emit wrote on behalf of 3 tests"),
        ("busy", "accepted: only a cache"),
        ("busy", "mesh-cam-probe > mesh-emit: write 9 bytes"),
        ("hostile", "Warning: the last pass used the fanotify backend"),
    ],
)
def test_the_page_says(pages, name, phrase):
    assert phrase in pages[name].text


def test_a_month_of_a_years_passes_is_in_the_picture():
    snapshot = history(365)
    page = page_of(overview(NAMES, snapshot), {})
    assert "had no result in these 30 days" in page.text


def test_swept_never_stands_without_its_window(pages):
    source = pages["busy"].text
    whole = re.findall(r"swept=\d+/700 from=mesh-[a-z-]+ wrapped=0", source)
    assert len(whole) == source.count("swept=") > 0


def test_nothing_but_its_own_style_and_script_is_allowed(pages):
    attributes = pages["busy"].attributes
    policy = attributes[attributes.index(("http-equiv", "Content-Security-Policy")) + 1][1]
    assert re.sub("'sha256-[^']+'", "HASH", policy) == (
        "default-src 'none'; style-src HASH; script-src HASH; base-uri 'none'; form-action 'none'"
    )
    assert {value[0] for key, value in attributes if key in ("href", "src")} == {"#"}


def test_hostile_text_is_shown_as_text_and_never_in_an_attribute(pages):
    page = pages["hostile"]
    assert_inert(page)
    assert f"meshtrace on {HOSTILE_SHOWN}" in page.text
    assert f"accepted: {HOSTILE_SHOWN}" in page.text
    assert not [value for _, value in page.attributes if "onerror" in (value or "")]


def test_a_flood_of_findings_shares_one_dump_and_crowds_out_no_other_tool():
    snapshot, runs = Snapshot(), {}
    forge(snapshot, runs, b"mesh-b", [b"%d.log" % n for n in range(10_000)])
    forge(snapshot, runs, b"mesh-d", [b"closed.log"], state=FindingState.FIXED)
    forge(snapshot, runs, b"mesh-t", [b"last.log"])
    page = page_of(overview(TEN, snapshot), runs)
    assert page.text.count("mesh-b: forgery") == 1
    assert page.attributes.count(("class", "finding")) == 2000
    assert "lists 2,000 of 10,002 findings" in page.text
    assert "last.log" in page.text
    assert "closed.log" not in page.text


def test_the_cap_on_dumps_is_stated():
    snapshot, runs = Snapshot(), {}
    for number in range(1001):
        forge(snapshot, runs, b"mesh-%d" % number, [b"a.log"])
    page = page_of(overview(TEN, snapshot), runs)
    assert page.tags.count("pre") == 1000
    assert "the dumps of 1,000 of 1,001 runs" in page.text
    assert page.text.count("is not in this page") == 1


def test_a_finding_outlives_its_run():
    snapshot = Snapshot()
    forge(snapshot, {}, b"mesh-b", [b"a.log"], state=FindingState.FIXED)
    assert "Run 1 is no longer stored" in page_of(overview(TEN, snapshot), {}).text


def test_the_command_writes_a_private_page_of_a_real_sweep(box):
    name = os.fsdecode(b"mesh-" + HOSTILE.replace(b"/", b""))
    box.write("line", HOSTILE)
    box.tool(
        name, """bash -c 'printf "%s\\n" "$1" >> "$MESH_HOME/<mark>.log"' - "$(< "$BOX/line")" """
    )
    assert box.sweep(backend="ebpf").code == 1
    box.read("report", "-o", "page.html")
    path = box.root / "page.html"
    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_uid) == (0o600, box.owner.pw_uid)
    page = Page(path.read_text("utf-8"))
    assert_inert(page)
    assert f"mesh-{HOSTILE_SHOWN.replace('/', '')}: forgery" in page.text
    assert re.search(
        r"/<mark>.log \[rule \S+\] \| <img src=x onerror=alert\(1\)></pre></script>", page.text
    )
    assert " - $'<img src=x onerror=alert(1)></pre></script>" in page.text


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("name", ["busy", "hostile"])
def test_nothing_overflows_even_with_everything_open(browser, files, name, width):
    browser.open(files[name], width)
    browser.evaluate(OPEN_ALL)
    assert browser.evaluate("innerWidth") == width
    too_wide = """[...document.querySelectorAll("html, .card")]
        .filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.id || each.tagName)"""
    assert browser.evaluate(too_wide) == []
    assert browser.evaluate(BROKEN_WORDS) == []


def test_the_colours_follow_the_scheme(browser, files):
    def red_of(scheme):
        browser.open(files["one pass"], scheme=scheme)
        style = "getComputedStyle(document.body)"
        colours = browser.evaluate(f"[{style}.backgroundColor, {style}.color]")
        return [int(re.search(r"\d+", colour)[0]) for colour in colours]

    (paper, ink), (night, chalk) = red_of("light"), red_of("dark")
    assert max(ink, night) < 50 < 200 < min(paper, chalk)


def test_findings_are_filtered_by_text_and_state(browser, files):
    def shown(words, state):
        browser.evaluate("words.focus(); words.select()")
        browser.call("Input.insertText", text=words)
        browser.evaluate(f"document.querySelector('#findings [value={state}]').click()")
        tools = browser.visible(".finding .tool")
        assert browser.text("#findings output").startswith(f"{len(tools)} shown")
        return tools

    browser.open(files["busy"])
    assert shown("EVENTS.log wifi", "all") == ["mesh-wifi-scan"]
    assert shown("mesh-emit", "open") == ["mesh-cam-probe", "mesh-chat-send", "mesh-wifi-scan"]
    assert shown(" ", "accepted") == ["mesh-dns-ping"]
    assert shown(".log", "closed") == ["mesh-voice-beat"]
    assert shown("voice", "open") == []
    assert browser.visible(".cause") == []


def test_a_finding_opens_to_its_dump(browser, files):
    browser.open(files["busy"])
    assert browser.visible("pre") == []
    browser.evaluate("""new Promise((done) => {
        const finding = document.querySelectorAll(".shared .finding")[1];
        finding.addEventListener("toggle", () => done());
        finding.querySelector("summary").click();
    })""")
    [dump] = browser.visible(".finding pre")
    assert dump.startswith("mesh-chat-send: forgery")
    assert "| probe ok\n" in dump


@pytest.mark.parametrize("name", ["hostile", "empty store"])
def test_the_page_fetches_nothing_and_raises_nothing(browser, files, name):
    browser.open(files[name])
    browser.evaluate(OPEN_ALL)
    assert browser.evaluate("document.querySelectorAll('img, mark').length") == 0
    asked = [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")]
    assert asked == [files[name].as_uri()]
    # A breach of the policy is logged here.
    assert browser.seen("Log.entryAdded") + browser.seen("Runtime.exceptionThrown") == []


def tools_shown(browser):
    return browser.visible("#tools tbody th")


def test_one_tool_is_found_among_700_by_keyboard(browser, files):
    browser.open(files["busy"])
    assert browser.visible("#tools output") == ["25 of 701 shown"]
    browser.press("/", *"VPN tail")
    assert tools_shown(browser) == ["mesh-vpn-tail"]
    browser.press(*["Backspace"] * 8, *"mesh-vpn-ta*")
    assert tools_shown(browser) == ["mesh-vpn-tail"]
    browser.press(*["Backspace"] * 12, *"mesh-emit")
    assert tools_shown(browser) == ["mesh-cam-probe", "mesh-chat-send", "mesh-wifi-scan"]
    browser.press(*["Backspace"] * 9, "Tab", *["ArrowRight"] * 3)
    assert tools_shown(browser) == ["mesh-power-drain"]
    assert "3 passes ended while its test ran." in browser.text("#tools tbody")


def test_the_tools_sort_both_ways_and_unfold_by_keyboard(browser, files):
    browser.open(files["busy"])
    assert tools_shown(browser)[0] == "mesh-backup-check"
    browser.press("/", "Tab", "Tab", "Enter")
    assert tools_shown(browser) == [name.decode() for name in NAMES[:25]]
    browser.press("Enter")
    assert tools_shown(browser)[0] == NAMES[-1].decode()
    browser.press("Tab", "Tab", "Tab", "Enter")
    view, _ = busy_box()
    costliest = max(view.tools, key=lambda row: row.record.cost or 0)
    assert tools_shown(browser)[0] == costliest.name.decode()
    browser.press("Tab", "Enter")
    shown = tools_shown(browser)
    assert len(shown) == 701
    assert browser.evaluate("document.activeElement.cells[0].textContent") == shown[25]


def test_a_link_under_needs_action_shows_its_tools(browser, files):
    browser.open(files["busy"])
    browser.press("/", *"vpn")
    browser.evaluate("document.querySelector('#action [data-show=quarantined]').click()")
    assert tools_shown(browser) == ["mesh-power-drain"]


def test_a_phone_loses_no_text(browser, files):
    def words_at(width):
        browser.open(files["busy"], width)
        browser.evaluate(OPEN_ALL)
        # The alphabet under the windows has fewer labels on a phone, as any axis would.
        browser.evaluate("document.querySelector('.axis').remove()")
        return Counter(browser.text("body").split())

    # Sentences need no column title once each has its own line.
    assert words_at(1280) - words_at(390) == {"Why": 1}
