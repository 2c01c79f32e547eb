/** Files that are chosen, pasted or dropped. The server gets their bytes, and never a path. */

import { busy, call, Refusal } from "./api.js";
import { h } from "./dom.js";
import { clear, report } from "./problems.js";
import { encoded, set, watch } from "./store.js";

const MAX_BYTES = 5 * 2 ** 20; // what fits in a request, once encoded

/** @param {string} path @param {File} file */
export async function upload(path, file) {
  if (file.size > MAX_BYTES)
    throw new Refusal(`${file.name} is over the page's limit of 5 MiB. Use the command line.`);
  busy(1);
  try {
    const bytes = await file.arrayBuffer().catch(() => {
      throw new Refusal(`${file.name} cannot be read. Give a file, not a folder.`);
    });
    const data = btoa(Array.from(new Uint8Array(bytes), (byte) => String.fromCharCode(byte)).join(""));
    return await call(path, { name: file.name, data });
  } finally {
    busy(-1);
  }
}

/** @param {string} label @param {(file: File) => void} take */
export function fileButton(label, take) {
  const input = h("input", { type: "file", hidden: true });
  input.onchange = () => {
    if (input.files?.[0]) take(input.files[0]);
    input.value = "";
  };
  return h("span", {}, h("button", { type: "button", onclick: () => input.click() }, label), input);
}

/** The Open button and its dialog. The whole page also takes a drop or a paste. */
export function openButton() {
  const text = h("textarea", {
    rows: 10,
    spellcheck: "false",
    "aria-label": "Pasted file",
    placeholder: '{"model_type": "llama", …}',
  });
  const problem = h("p", { class: "notice bad", role: "alert", hidden: true });
  const pasted = (/** @type {string} */ content) => open(new File([content], "pasted text"));
  const dialog = h(
    "dialog",
    { "aria-label": "Open a file", onclose: () => (problem.hidden = true) },
    h("h2", {}, "Open your own"),
    h(
      "p",
      { class: "muted" },
      "A model’s config.json, a profile from meshplan calibrate, a hardware file or a fitted law. Paste it here, or drop it anywhere on the page. It becomes part of the link.",
    ),
    text,
    problem,
    h(
      "footer",
      {},
      fileButton("Choose a file…", open),
      h("button", { type: "button", onclick: () => dialog.close() }, "Cancel"),
      h("button", { type: "button", class: "primary", onclick: () => pasted(text.value) }, "Use this text"),
    ),
  );

  /** @param {File} file */
  async function open(file) {
    try {
      const values = Object.entries(await upload("/page/open", file));
      clear(dialog);
      set(Object.fromEntries(values.map(([key, value]) => [key, encoded(value)])));
      dialog.close();
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      if (dialog.open) Object.assign(problem, { hidden: false, textContent: error.message });
      else report(dialog, error.message);
    }
  }

  watch(() => clear(dialog));
  document.body.append(dialog);
  document.addEventListener(
    "dragover",
    (drag) => drag.dataTransfer?.types.includes("Files") && drag.preventDefault(),
  );
  document.addEventListener("drop", (drop) => {
    const file = drop.dataTransfer?.files[0];
    if (!file || drop.defaultPrevented) return;
    drop.preventDefault();
    open(file);
  });
  document.addEventListener("paste", ({ target, clipboardData }) => {
    const content = clipboardData?.getData("text") ?? "";
    const typing = target instanceof HTMLInputElement || target instanceof HTMLTextAreaElement;
    if (!typing && content.trimStart().startsWith("{")) pasted(content);
  });
  return h("button", { type: "button", onclick: () => dialog.showModal() }, "Open…");
}
