/** The chosen layout as a trainer's own files, to copy or download. */

import { listOf } from "../shell/choices.js";
import { copyText, download, select } from "../shell/controls.js";
import { fill, h } from "../shell/dom.js";
import { card, listItems } from "../shell/parts.js";
import { Question } from "../shell/question.js";
import { current } from "../shell/store.js";

/** @typedef {{ caption: string, files: Record<string, string>, notes: string[], warning: string | null }} Export */

/** @param {() => object | undefined} chosenJob The job and the profile, while they answer the present state. */
export function exporter(chosenJob) {
  const element = card("Launch it");
  const tabs = h("span", { class: "segmented", role: "group", "aria-label": "Files" });
  const text = h("pre", { tabindex: 0, "aria-label": "The file's text" });
  const warning = h("p", { class: "notice bad", hidden: true });
  const notes = h("ul", { class: "notes" });
  let open = "";
  let preferred = "";

  /** @param {Export} exported */
  function show(exported) {
    const names = Object.keys(exported.files);
    open = names.includes(preferred) ? preferred : names[0];
    const tab = (/** @type {string} */ name) => {
      const onclick = () => {
        preferred = name;
        show(exported);
        /** @type {HTMLElement} */ (tabs.children[names.indexOf(name)]).focus();
      };
      return h("button", { type: "button", "aria-pressed": String(name === open), onclick }, name);
    };
    element.show(exported);
    fill(tabs, names.map(tab));
    fill(notes, listItems(exported.notes));
    text.textContent = exported.files[open] ?? "";
    warning.hidden = !(warning.textContent = exported.warning);
  }

  const asked = new Question({
    view: "plan",
    route: "plan/export",
    body: () => chosenJob() && { ...chosenJob(), to: current()["plan.export"] },
    show,
    refused: (caption) => show({ caption, files: {}, notes: [], warning: null }),
    regions: [element],
    whenInSight: element,
  });
  const copy = asked.button("Copy", ({ files }) => void copyText(copy, files[open]));
  const save = asked.button("Download", ({ files }) => download(open, new Blob([files[open]])));
  element.tools.append(
    select({ key: "plan.export", choices: [["", "the layout’s trainer"], ...listOf("plan.export")] }),
  );
  element.body.append(
    warning,
    h("div", { class: "file-bar" }, tabs, h("span", { class: "tools" }, copy, save)),
    text,
    notes,
  );
  return element;
}
