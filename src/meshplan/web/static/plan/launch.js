/** A launch file that was opened: what `check` says of it, and the diagnosis of a log beside it. */

import { download, numberField, textField } from "../shell/controls.js";
import { fill, h } from "../shell/dom.js";
import { fileAt, fileButton, launchBody, openFile, takeOverJob } from "../shell/files.js";
import { card, listItems, table, verdictBadge } from "../shell/parts.js";
import { Question } from "../shell/question.js";
import { current, set, watch } from "../shell/store.js";

/**
 * @typedef {object} Checked As in web/launch.py.
 * @property {string} caption
 * @property {string | null} verdict
 * @property {string} brief
 * @property {string[]} warnings
 * @property {string[]} notes
 * @property {Record<string, unknown>} state
 * @property {string} conclusion
 * @property {{ headline: string, changes: import("../shell/parts.js").Table, state: Record<string, unknown>, files: Record<string, string> } | null} advice
 *
 * @typedef {import("../shell/parts.js").Content & { summary: string, suspects: string[][], notes: string[] }} Diagnosed
 */

/** A card that shows while the file that `key` names is at hand. @param {string} title @param {string} key */
function fileCard(title, key) {
  const element = card(title);
  watch(() => (element.hidden = !fileAt(key)));
  const close = h("button", { type: "button", onclick: () => set({ [key]: null }) }, "Close");
  return {
    element,
    close,
    findings: element.body.insertBefore(h("div", { class: "findings" }), element.body.firstChild),
  };
}

/** @param {string} message */
const refusal = (message) => h("p", { class: "notice bad", role: "alert" }, message);

export function launchCheck() {
  const { element, close, findings } = fileCard("Your launch file", "plan.launch");
  const inputs = h(
    "div",
    { class: "fields" },
    textField("plan.variables", "NNODES=4 TP=2"),
    numberField("plan.vocab", { placeholder: "from the file", start: 32768 }),
  );

  /** @param {Checked} checked */
  function show({ caption, verdict, brief, warnings, notes, conclusion, advice }) {
    element.show({ caption });
    tryIt.hidden = save.hidden = !advice;
    fill(
      findings,
      h("p", {}, verdict && [verdictBadge(verdict), " "], brief),
      warnings.length > 0 && h("ul", { class: "notice warn" }, listItems(warnings)),
      h("p", {}, h("b", {}, advice?.headline ?? conclusion)),
      advice && h("div", { class: "scroll" }, table(advice.changes)),
      h("ul", { class: "notes" }, listItems(notes)),
    );
  }

  /** @type {Question<Checked>} */
  const asked = new Question({
    view: "plan",
    route: "plan/check",
    body: () => fileAt("plan.launch") && launchBody(),
    show,
    refused(message) {
      element.show({ caption: `${fileAt("plan.launch")?.name}. If it names other files, drop those too.` });
      fill(findings, refusal(message));
    },
    regions: [findings, /** @type {HTMLElement} */ (element.querySelector("header p"))],
  });
  const tryIt = asked.button("Try the advice", ({ advice }) => advice && takeOverJob(advice.state));
  const save = asked.button("Download the changed file", ({ advice }) => {
    for (const [name, text] of Object.entries(advice?.files ?? {})) download(name, new Blob([text]));
  });
  element.tools.append(
    asked.button("Show the file’s job", ({ state }) => takeOverJob(state)),
    tryIt,
    save,
    fileButton("Add a log…", (file) => openFile(file, "log")),
    close,
  );
  element.body.append(inputs);
  return element;
}

/** @param {() => object | undefined} shownJob The job on the page, while it answers the present state. */
export function diagnosis(shownJob) {
  const { element, close, findings } = fileCard("Diagnosis", "plan.log");

  function body() {
    const log = fileAt("plan.log");
    const comparesWithJob = !fileAt("plan.launch") && current()["plan.exact"];
    if (!log || (comparesWithJob && !shownJob())) return undefined;
    return { ...launchBody(), log, ...(comparesWithJob && shownJob()) };
  }

  /** @param {string[]} suspect */
  const entry = ([heading, evidence, test, fix]) =>
    h(
      "li",
      {},
      h("b", {}, heading),
      h("p", {}, evidence),
      h("p", {}, h("i", {}, "Test: "), test),
      h("p", {}, h("i", {}, "Fix: "), fix),
    );

  new Question({
    view: "plan",
    route: "plan/diagnosis",
    body,
    show(/** @type {Diagnosed} */ found) {
      element.show(found);
      fill(
        findings,
        h("p", {}, h("b", {}, found.summary)),
        h("ol", {}, found.suspects.map(entry)),
        h("ul", { class: "notes" }, listItems(found.notes)),
      );
    },
    refused(message) {
      element.show({ caption: fileAt("plan.log")?.name });
      fill(findings, refusal(message));
    },
    regions: [element],
  });
  element.tools.append(close);
  return element;
}
