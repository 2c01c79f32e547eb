/** The chosen layout as a trainer's own files, to copy or download. */

import { copyButton, download, select } from "../shell/controls.js";
import { fill, h } from "../shell/dom.js";
import { card } from "../shell/parts.js";
import { patient } from "./patient.js";

/** @typedef {{ trainer: string, version: string, files: Record<string, string>, notes: string[] }} Export */

/** @param {string[]} trainers */
export function exporter(trainers) {
  const element = card("Launch it");
  const tabs = h("span", { class: "segmented", role: "group", "aria-label": "Files" });
  const text = h("pre", { tabindex: 0, "aria-label": "The file's text" });
  const notes = h("ul", { class: "notes" });
  /** @type {Record<string, string>} */
  let files = {};
  let job = "";
  let open = "launch.sh";

  /** @param {string} name */
  function openFile(name) {
    open = name;
    text.textContent = files[name];
    for (const tab of tabs.children) tab.ariaPressed = String(tab.textContent === name);
  }

  /** @param {string} caption @param {Record<string, string>} exported @param {string[]} lines */
  function show(caption, exported, lines) {
    files = { ...exported, "job.json": job };
    element.show({ caption });
    fill(
      tabs,
      Object.keys(files).map((name) => h("button", { type: "button", onclick: () => openFile(name) }, name)),
    );
    fill(
      notes,
      lines.map((line) => h("li", {}, line)),
    );
    openFile(open in files ? open : Object.keys(files)[0]);
  }

  const ask = patient(
    element,
    "/page/plan/export",
    (/** @type {Export} */ { trainer, version, files, notes }) =>
      show(
        `For ${trainer} ${version}. Exports are checked by the trainers’ own parsers, and have not been launched on accelerators.`,
        files,
        notes,
      ),
    (message) => show(message, {}, []),
  );
  const save = h(
    "button",
    { type: "button", onclick: () => download(open, new Blob([files[open]])) },
    "Download",
  );
  element.tools.append(
    select({ key: "plan.export", label: "Export to", choices: [["", "its own trainer"], ...trainers] }),
  );
  element.body.append(
    h(
      "div",
      { class: "file-bar" },
      tabs,
      h(
        "span",
        { class: "tools" },
        copyButton("Copy", () => files[open]),
        save,
      ),
    ),
    text,
    notes,
  );
  return {
    element,
    /** @param {object} chosen @param {string} [to] */
    want(chosen, to) {
      job = `${JSON.stringify(chosen, null, 2)}\n`;
      ask({ job: chosen, to });
    },
  };
}
