/** The ranked layouts: choose one, or set one beside the chosen. */

import { fill, h } from "../shell/dom.js";
import { card, table } from "../shell/parts.js";
import { encoded, set } from "../shell/store.js";
import { held } from "./editor.js";

/** @param {string} verdict */
export const verdictClass = (verdict) => ({ fits: "good", tight: "warn" })[verdict] ?? "bad";

/** "dp16 tp4" as coloured tags. @param {string} text */
function degreeTags(text) {
  const degrees = [...text.matchAll(/([a-z]+)(\d+)/g)];
  return degrees.length
    ? degrees.map(([, axis, degree]) =>
        h("span", { class: `degree ${axis}` }, `${axis.toUpperCase()} `, h("b", {}, degree)),
      )
    : text;
}

/** @param {HTMLTableRowElement} row @param {number} index @param {import("./view.js").Answer} answer */
function dress(row, index, { pick, pins, verdicts, ranking }) {
  const [place, layout, trainer, settings] = ranking.rows[index];
  const chosen = index + 1 === pick;
  const radio = h("input", {
    type: "radio",
    name: "pick",
    id: `pick-${place}`,
    checked: chosen,
    "aria-label": `Layout ${place}: ${layout}`,
  });
  const compare = h(
    "button",
    { type: "button", id: `versus-${place}`, "aria-label": `Compare layout ${place}` },
    "Compare",
  );
  compare.onclick = (click) => {
    click.stopPropagation();
    set({ "plan.versus": encoded(held(pins[index])) });
  };
  row.onclick = () => set({ "plan.pick": index ? place : null });
  row.classList.toggle("chosen", chosen);
  fill(row.cells[0], radio);
  fill(
    row.cells[1],
    h("div", { class: "degrees" }, degreeTags(layout)),
    h("div", { class: "settings" }, h("b", {}, trainer), ` ${settings}`),
  );
  if (verdicts[index] !== "fits")
    row.lastElementChild?.prepend(
      h("span", { class: `badge ${verdictClass(verdicts[index])}` }, verdicts[index]),
      " ",
    );
  row.append(h("td", { class: "number" }, compare));
}

export function ranking() {
  const element = card("Fastest layouts");
  const rows = h("div", { class: "scroll" });
  element.body.append(rows);
  return {
    element,
    show(/** @type {import("./view.js").Answer} */ answer) {
      const focused = rows.contains(document.activeElement) && document.activeElement?.id;
      const drawn = table(answer.ranking);
      for (const row of drawn.rows) for (const merged of [3, 2]) row.deleteCell(merged);
      drawn.rows[0].cells[0].textContent = "";
      drawn.rows[0].append(h("th"));
      [...drawn.tBodies[0].rows].forEach((row, index) => dress(row, index, answer));
      element.show({ caption: answer.searched });
      fill(rows, drawn);
      if (focused) document.getElementById(focused)?.focus();
    },
  };
}
