// @ts-check
// Uses the timeline in this page's frame as a person would, and writes down what it showed.

addEventListener("load", () => {
  const page = frames[0].document;
  /** @param {string} selector */
  const one = (selector) => /** @type {HTMLInputElement} */ (page.querySelector(selector));
  const seen = [one("#count").textContent];

  const axis = one(".axis div").getBoundingClientRect();
  const [from, to] = [0.25, 0.5].map((part) => ({ clientX: axis.left + part * axis.width, bubbles: true }));
  one(".track").dispatchEvent(new MouseEvent("mousedown", from));
  one(".track").dispatchEvent(new MouseEvent("mouseup", to));
  const rows = page.querySelectorAll("tbody tr:not([hidden])").length;
  seen.push(`a quarter: ${rows > 1200 && rows < 1300}`);

  one("#whole").click();
  one("#filter").value = "shop/data-7 dead-mount";
  one("#filter").dispatchEvent(new Event("input"));
  seen.push(one("#count").textContent, `${page.querySelectorAll(".lane:not([hidden])").length} lane`);

  one(".span.finding:not([hidden])").click();
  seen.push(JSON.parse(one("#details pre").textContent ?? "").message);
  document.body.textContent = seen.join("; ");
});
