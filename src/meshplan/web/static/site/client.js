/** The static site's way to Python: answers that were built in, or else a worker that runs Pyodide. */

import { pause } from "../shell/dom.js";
import { clear, report } from "../shell/problems.js";

const RESTART_MS = 3000;
const FAILED = { error: "meshplan failed on this input. The browser’s console says why." };
/** A small question that makes Python import what a plan needs, before anyone waits for it. */
const WARM_UP = JSON.stringify({ model: "gpt2", hardware: "h100", chips: 1, seq_len: 128, batch: 1 });

/** @typedef {{ route: string, body: string, resolve: (answer: any) => void, ticket?: string }} Request */

/** @type {Request[]} */
let waiting = [];
/** @type {Request | undefined} */
let running;
/** Set once Python is live. @type {Worker | undefined} */
let live;
/** @type {Promise<{ route: string, body: object, answer: unknown }[]> | undefined} */
let builtIn;

/** The worker hears no message while it computes, but it can see that a ticket's URL has been revoked. */
function sendNext() {
  if (!live || running || !(running = waiting.shift())) return;
  running.ticket = URL.createObjectURL(new Blob());
  live.postMessage({ route: running.route, body: running.body, ticket: running.ticket });
}

/** @param {unknown} answer */
function finish(answer) {
  if (running?.ticket) URL.revokeObjectURL(running.ticket);
  running?.resolve(answer);
  running = undefined;
}

function startWorker() {
  const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  const restart = async (/** @type {string} */ cause) => {
    worker.onerror = worker.onmessage = null;
    worker.terminate();
    live = undefined;
    finish(FAILED);
    report(startWorker, { message: `Python could not run: ${cause}. Trying again.` });
    await pause(RESTART_MS);
    startWorker();
  };
  worker.onerror = ({ message }) => restart(message ?? "its files did not load");
  worker.onmessage = ({ data }) => {
    if ("crash" in data) return restart(data.crash);
    if ("progress" in data)
      return report(startWorker, { message: data.message, progress: data.progress, passing: true });
    if ("answer" in data) finish(data.answer ? JSON.parse(data.answer) : FAILED);
    else {
      live = worker;
      clear(startWorker);
      if (!waiting.length) waiting.push({ route: "plan", body: WARM_UP, resolve: () => {} });
    }
    sendNext();
  };
}

/** @param {object} body */
const canonical = (body) => JSON.stringify(Object.entries(body).sort());

/** @param {string} route @param {string} body @param {AbortSignal} [signal] @returns {Promise<any>} */
export async function askWorker(route, body, signal) {
  builtIn ??= fetch("built-in.json")
    .then((response) => response.json())
    .catch(() => []) // Python gives the same answers, only later
    .finally(() => setTimeout(startWorker, 100)); // after the first paint
  const alike = (await builtIn).filter((each) => each.route === route);
  const known = alike.find((each) => canonical(each.body) === canonical(JSON.parse(body)));
  if (known) return known.answer;
  signal?.throwIfAborted();
  return new Promise((resolve, reject) => {
    /** @type {Request} */
    const request = { route, body, resolve };
    signal?.addEventListener("abort", () => {
      waiting = waiting.filter((each) => each !== request);
      if (request.ticket) URL.revokeObjectURL(request.ticket);
      reject(signal.reason);
    });
    waiting.push(request);
    sendNext();
  });
}
