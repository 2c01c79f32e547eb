/** Files that are chosen, pasted or dropped. Python gets their bytes, and never a path. */

import { NOT_OF_THE_JOB } from "./defaults.js";
import { busy, h } from "./dom.js";
import { clear, report } from "./problems.js";
import { call, Refusal } from "./python.js";
import { asState, attach, attached, current, scene, set, watch } from "./store.js";

const MAX_BYTES = 5 * 2 ** 20; // what fits in a request, once encoded

/** @typedef {{ name: string, data: string }} Upload As in web/inputs.py. */

/** The key of the state that names a file of each kind. The file itself stays out of the link. */
const KEY_OF_KIND = { losses: "budget.table", launch: "plan.launch", beside: "plan.beside", log: "plan.log" };

/** @param {File} file @returns {Promise<Upload>} */
async function read(file) {
  if (file.size > MAX_BYTES)
    throw new Refusal(`${file.name} is over the page's limit of 5 MiB. Use the command line.`);
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Refusal(`${file.name} cannot be read. Give a file, not a folder.`);
  });
  const data = btoa(Array.from(new Uint8Array(bytes), (byte) => String.fromCharCode(byte)).join(""));
  return { name: file.name, data };
}

/** The file that a key of the state names, if this browser has it. @param {string} key @returns {Upload | undefined} */
export function fileAt(key) {
  return key in current() ? attached(`file ${current()[key]}`) : undefined;
}

/** `LaunchQuestion` in web/launch.py. */
export function launchBody() {
  const { "plan.beside": beside = "", "plan.variables": variables, "plan.vocab": vocab } = current();
  const files = beside.split(",").flatMap((id) => attached(`file ${id}`) ?? []);
  return { ...scene(), launch: fileAt("plan.launch"), beside: files, variables, vocab };
}

/** Make this the job of the Plan view, with nothing left of the last. @param {Record<string, unknown>} values As from web/job_state.py. */
export function takeOverJob(values) {
  const old = Object.keys(current()).filter(
    (key) => key.startsWith("plan.") && !NOT_OF_THE_JOB.includes(key),
  );
  set({ ...Object.fromEntries(old.map((key) => [key, null])), ...asState(values) });
}

/** Keep a file, and give the changes of state that name it. @param {keyof typeof KEY_OF_KIND} kind @param {Upload} upload */
function kept(kind, upload) {
  const id = Math.random().toString(36).slice(2, 10);
  attach(`file ${id}`, upload);
  const earlier = kind === "beside" ? current()[KEY_OF_KIND.beside] : undefined;
  return { [KEY_OF_KIND[kind]]: earlier ? `${earlier},${id}` : id };
}

/**
 * Let a file change the state. Returns why it cannot, or "".
 * @param {File} file @param {keyof typeof KEY_OF_KIND} [knownKind]
 */
async function take(file, knownKind) {
  busy(1);
  try {
    const upload = await read(file);
    const { kind, state } = knownKind
      ? { kind: knownKind, state: {} }
      : await call("open", { ...upload, page: launchBody() });
    const values = { ...state, ...(kind in KEY_OF_KIND && kept(kind, upload)) };
    if ("plan.exact" in state) takeOverJob({ "plan.launch": null, ...values });
    else set(asState(values));
    if (state.view === "plan") window.scrollTo(0, 0);
    return "";
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    return error.message;
  } finally {
    busy(-1);
  }
}

/** @param {File} file @param {keyof typeof KEY_OF_KIND} [knownKind] */
export async function openFile(file, knownKind) {
  const message = await take(file, knownKind);
  if (message) report(openFile, { message, closable: true });
}

/** @param {string} label @param {(file: File) => void} use */
export function fileButton(label, use) {
  const input = h("input", { type: "file", hidden: true });
  input.onchange = () => {
    if (input.files?.[0]) use(input.files[0]);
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
      "A launch file or a job, a trainer’s log or an out-of-memory message, a model’s config.json, a profile, a hardware file, a fitted law or a table of losses. Paste it here, or drop it anywhere on the page. It never leaves your computer, and launch files and logs stay out of links.",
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
    if (!dialog.open) return openFile(file);
    problem.hidden = !(problem.textContent = await take(file));
    if (problem.hidden) dialog.close();
  }

  watch(() => clear(openFile));
  document.body.append(dialog);
  document.addEventListener(
    "dragover",
    (drag) => drag.dataTransfer?.types.includes("Files") && drag.preventDefault(),
  );
  document.addEventListener("drop", async (drop) => {
    const files = [...(drop.dataTransfer?.files ?? [])];
    if (!files.length) return;
    drop.preventDefault();
    // A script goes first, since it decides what the others are.
    const isScript = (/** @type {File} */ file) => Number(/\.(sh|bash|slurm|sbatch)$/i.test(file.name));
    for (const file of files.sort((one, other) => isScript(other) - isScript(one))) await open(file);
  });
  document.addEventListener("paste", ({ target, clipboardData }) => {
    const content = clipboardData?.getData("text") ?? "";
    const typing = target instanceof HTMLInputElement || target instanceof HTMLTextAreaElement;
    if (!typing && /^\s*\{|\S\s*\n\s*\S|\s--\w|out of memory/i.test(content)) pasted(content);
  });
  return h("button", { type: "button", onclick: () => dialog.showModal() }, "Open…");
}
