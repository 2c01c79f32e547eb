/** The ranked layouts: choose one, or set one beside the chosen. */

import { fill, h } from "../shell/dom.js";
import { card, keyList, table, verdictBadge } from "../shell/parts.js";
import { current, encoded, set } from "../shell/store.js";
import { held } from "./editor.js";

/** "dp16 tp4" as coloured tags. @param {string} text */
function degreeTags(text) {
  const degrees = [...text.matchAll(/([a-z]+)(\d+)/g)];
  return degrees.length
    ? degrees.map(([, axis, degree]) =>
        h("span", { class: `degree ${axis}` }, `${axis.toUpperCase()} `, h("b", {}, degree)),
      )
    : text;
}

/** A row is remembered by its layout, since its place changes with the question. @param {import("./view.js").Answer} answer @param {number} index */
const layoutAt = ({ pins }, index) => encoded(held(pins[index]));

/**
 * @param {HTMLTableRowElement} row @param {number} index @param {import("./view.js").Answer} answer
 * @param {import("./view.js").PlanQuestion} asked
 */
function fillRow(row, index, answer, asked) {
  const { pick, verdicts, ranking } = answer;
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
    if (asked.answer !== answer) return;
    set({ "plan.versus": layoutAt(answer, index), "plan.chosen": layoutAt(answer, pick - 1) });
  };
  row.onclick = (click) => {
    if (asked.answer !== answer) return click.preventDefault();
    const followsTheBest = !index && !current()["plan.versus"];
    set({ "plan.chosen": followsTheBest ? null : layoutAt(answer, index), "plan.pick": null });
  };
  row.classList.toggle("chosen", chosen);
  fill(row.cells[0], h("span", { class: "place" }, radio, place));
  fill(
    row.cells[1],
    h("div", { class: "degrees" }, degreeTags(layout)),
    h("div", { class: "settings" }, h("b", {}, trainer), ` ${settings}`),
  );
  if (verdicts[index] !== "fits") row.lastElementChild?.prepend(verdictBadge(verdicts[index]), " ");
  row.append(h("td", { class: "number" }, compare));
}

/** @param {import("./view.js").PlanQuestion} asked */
export function ranking(asked) {
  const element = card("Fastest layouts");
  const rows = h("div", { class: "scroll" });
  element.body.append(rows);
  const key = card("Key to the layouts");
  return {
    element,
    key,
    show(/** @type {import("./view.js").Answer} */ answer) {
      const focused = rows.contains(document.activeElement) && document.activeElement?.id;
      const drawn = table(answer.ranking);
      for (const row of drawn.rows) for (const merged of [3, 2]) row.deleteCell(merged);
      drawn.rows[0].cells[0].textContent = "";
      drawn.rows[0].append(h("th"));
      [...drawn.tBodies[0].rows].forEach((row, index) => fillRow(row, index, answer, asked));
      element.show({ caption: answer.searched });
      fill(rows, drawn);
      fill(key.body, keyList(answer.key));
      if (focused) document.getElementById(focused)?.focus();
    },
  };
}
