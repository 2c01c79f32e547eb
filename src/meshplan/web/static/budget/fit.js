/** Fitting a law to the user's own table of losses, and budgeting by it. */

import { downloadJson, selectField } from "../shell/controls.js";
import { COLUMN_ROLES } from "../shell/defaults.js";
import { fill, h } from "../shell/dom.js";
import { fileAt, fileButton, openFile } from "../shell/files.js";
import { card, cardGrid } from "../shell/parts.js";
import { Question } from "../shell/question.js";
import { attach, attached, current, encoded, set, watch } from "../shell/store.js";

/**
 * @typedef {object} Fitted As in web/budget_fit.py.
 * @property {string[]} headers
 * @property {string | null} problem
 * @property {object | null} law
 * @property {number} runs
 * @property {import("../shell/parts.js").Content[]} cards
 */

const INVITATION = "Drop a table of sizes, tokens and losses on this page: CSV, TSV, JSON Lines or xlsx.";

function fitBody() {
  const table = fileAt("budget.table");
  const columns = COLUMN_ROLES.map((role) => [role, current()[`budget.${role}_column`]]);
  return table && { ...table, columns: Object.fromEntries(columns) };
}

export function fitting() {
  const [element, cards] = [card("Fit your own runs"), cardGrid()];
  const problem = h("p", { class: "notice bad", role: "alert", hidden: true });
  const columns = h("div", { class: "fields" });
  /** @type {Fitted | undefined} */
  let shown;
  /** @type {string | null} */
  let law = null;

  function follow() {
    const name = fileAt("budget.table")?.name;
    const isFollowed = Boolean(name && law && current()["budget.law"] === law);
    element.body.hidden = !name;
    save.hidden = cards.hidden = !isFollowed;
    const summary = `The budget follows the law fitted to the ${shown?.runs} runs of ${name}.`;
    element.show({ caption: isFollowed ? summary : INVITATION });
  }

  /** @param {Fitted} fitted */
  function show(fitted) {
    if (String(fitted.headers) !== String(shown?.headers))
      fill(
        columns,
        COLUMN_ROLES.map((role) =>
          selectField(`budget.${role}_column`, [["", "by its name"], ...fitted.headers]),
        ),
      );
    shown = fitted;
    problem.hidden = !(problem.textContent = fitted.problem);
    law = fitted.law && encoded(fitted.law);
    cards.show(fitted.cards);
    // After a reload or a step back in history, the law that the user chose stays.
    const fitId = JSON.stringify([current()["budget.table"], fitBody()?.columns]);
    if (law && !attached(fitId)) {
      attach(fitId, true);
      set({ "budget.law": law });
    }
    follow();
    element.scrollIntoView({ block: "nearest" });
  }

  const asked = new Question({
    view: "budget",
    route: "budget/fit",
    body: fitBody,
    show,
    refused: (message) => show({ headers: [], problem: message, law: null, runs: 0, cards: [] }),
    regions: [cards, problem],
    patience: 0,
  });
  const save = asked.button("Download the law", (fitted) => downloadJson("law.json", fitted.law));
  watch(follow);
  element.classList.add("fit");
  element.tools.append(
    save,
    fileButton("Choose a table…", (file) => openFile(file, "losses")),
  );
  element.body.append(problem, columns);
  return [element, cards];
}
