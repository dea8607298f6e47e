// @ts-check
// Adds the zoom, the filter and the details to a page that is whole without them.

/** Browsers lay out no element that is wider than some millions of pixels. */
const DEEPEST_ZOOM = 10000;
/** A shorter drag, in pixels, is a click. */
const SHORTEST_DRAG = 6;

/**
 * @param {string} selector
 * @param {ParentNode} within
 * @returns {HTMLElement[]}
 */
const all = (selector, within = document) => Array.from(within.querySelectorAll(selector));
/** @param {string} selector */
const one = (selector) => all(selector)[0];

const lanes = one("#lanes");
const axis = one(".axis div");
const details = one("#details");
const filter = /** @type {HTMLInputElement} */ (one("#filter"));
const kinds = /** @type {HTMLInputElement[]} */ (all(".key input"));
const first = Number(lanes.dataset.first);
const duration = Number(lanes.dataset.length);
const events = all("tbody tr").map((row) => ({
  row,
  at: (Number(row.dataset.at) - first) / duration,
  kind: all("i", row)[0].className,
  text: `${row.textContent} ${row.dataset.event}`.toLowerCase(),
}));
/** @param {Element} mark */
const eventOf = (mark) => events[Number(mark.getAttribute("href")?.slice(2))];

/** The part of the trace that is shown, in fractions of the whole. */
let view = { from: 0, width: 1 };

function draw() {
  const words = filter.value.toLowerCase().split(" ");
  const chosen = kinds.filter((box) => box.checked).map((box) => box.value);
  const passing = new Set(
    events.filter((it) => chosen.includes(it.kind) && words.every((word) => it.text.includes(word))),
  );
  for (const lane of all(".lane")) {
    const marks = all("a", lane);
    for (const mark of marks) mark.hidden = !passing.has(eventOf(mark));
    lane.hidden = marks.every((mark) => mark.hidden);
    const track = all(".track", lane)[0];
    track.style.width = `${100 / view.width}%`;
    track.style.left = `${(-100 * view.from) / view.width}%`;
  }
  for (const event of events) {
    const isInView = event.at >= view.from && event.at <= view.from + view.width;
    event.row.hidden = !(isInView && passing.has(event));
  }
  all("time", axis).forEach((tick, index, ticks) => {
    const at = view.from + (view.width * index) / (ticks.length - 1);
    tick.textContent = new Date((first + at * duration) / 1000).toISOString();
  });
  const shown = events.filter((event) => !event.row.hidden).length;
  one("#count").textContent = `${shown} of ${events.length} events`;
}

/**
 * @param {number} middle
 * @param {number} wanted The width to show.
 */
function zoom(middle, wanted) {
  const width = Math.min(1, Math.max(wanted, 1 / DEEPEST_ZOOM));
  view = { from: Math.min(Math.max(middle - width / 2, 0), 1 - width), width };
  draw();
}

/** @param {number} x A place in the window. */
function timeAt(x) {
  const box = axis.getBoundingClientRect();
  return view.from + (view.width * (x - box.left)) / box.width;
}

/** @param {HTMLElement} row */
function showDetails(row) {
  for (const old of all(".chosen")) old.classList.remove("chosen");
  row.classList.add("chosen");
  one("#details pre").textContent = JSON.stringify(JSON.parse(row.dataset.event ?? ""), null, 2);
  details.hidden = false;
}

/** @param {MouseEvent} press */
function drag(press) {
  press.preventDefault();
  const box = lanes.getBoundingClientRect();
  const band = Object.assign(document.createElement("div"), { id: "selection" });
  /** @param {MouseEvent} move */
  const follow = (move) => {
    const left = Math.min(press.clientX, move.clientX);
    const width = Math.abs(move.clientX - press.clientX);
    band.style.cssText = `left:${left}px;width:${width}px;top:${box.top}px;height:${box.height}px`;
  };
  /** @param {MouseEvent} release */
  const finish = (release) => {
    removeEventListener("mousemove", follow);
    band.remove();
    const [from, to] = [press.clientX, release.clientX].map(timeAt);
    if (Math.abs(release.clientX - press.clientX) >= SHORTEST_DRAG) {
      zoom((from + to) / 2, Math.abs(to - from));
    }
  };
  document.body.append(band);
  addEventListener("mousemove", follow);
  addEventListener("mouseup", finish, { once: true });
}

lanes.addEventListener("mousedown", drag);
document.addEventListener("click", (click) => {
  const target = /** @type {Element} */ (click.target);
  const mark = target.closest(".track a");
  const row = mark ? eventOf(mark).row : target.closest("tbody tr");
  if (row instanceof HTMLElement) {
    click.preventDefault();
    showDetails(row);
  }
});
one("#close").addEventListener("click", () => details.toggleAttribute("hidden", true));
one("#zoom-in").addEventListener("click", () => zoom(view.from + view.width / 2, view.width / 2));
one("#zoom-out").addEventListener("click", () => zoom(view.from + view.width / 2, view.width * 2));
one("#whole").addEventListener("click", () => zoom(0.5, 1));
for (const input of [filter, ...kinds]) input.addEventListener("input", draw);
for (const control of [one("#controls"), ...kinds]) control.hidden = false;
draw();
