/** Talking to the server, which does all the arithmetic. */

import { clear, report } from "./problems.js";
import { DEFAULTS, lastEdited } from "./store.js";

/** How long an answer is waited for once a newer question exists. */
const PATIENCE_MS = 250;

export class Refusal extends Error {
  /** @param {string} message @param {string | null} [field] */
  constructor(message, field) {
    super(message);
    this.field = field ?? undefined;
  }
}

class Unanswered extends Refusal {}

/**
 * One request: a GET without a body, else a POST. Throws a Refusal.
 * @param {string} path @param {unknown} [body] @param {AbortSignal} [signal] @returns {Promise<any>}
 */
export async function call(path, body, signal) {
  const post = {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  let response, answer;
  try {
    response = await fetch(path, { signal, ...(body === undefined ? {} : post) });
    answer = await response.json();
  } catch {
    throw new Unanswered(
      response
        ? "The server failed on this input. Its terminal says why."
        : "The server does not answer. Start it again with meshplan serve.",
    );
  }
  if (answer.error) throw new Refusal(answer.error, answer.field);
  return answer;
}

/**
 * A question that is asked again and again, as during a drag. One request is out at a time, and only
 * the newest question waits behind it, so an old answer never replaces a newer one.
 * @template T
 * @param {string} view The view that asks. A refusal of `dp` is marked at the field `VIEW.dp`.
 * @param {string} path
 * @param {(answer: T, body: any) => void} show
 * @param {(refusal: Refusal) => void} [refused] Replaces the marking.
 * @returns {((body: unknown) => boolean) & { cancel(): void }} Asks, and says whether the question was new.
 */
export function live(view, path, show, refused) {
  /** @type {{ body: unknown } | undefined} */
  let waiting;
  /** @type {AbortController | undefined} */
  let out;
  let lastAsked = "";
  let impatience = 0;
  let lastRefusal = "";
  let blamed = "";

  /** A refusal that names no field is put down to the edit that brought it on. @param {Refusal} refusal */
  function mark(refusal) {
    const { message, field } = refusal;
    const key = field?.split(".")[0] ?? "";
    if (key) blamed = key in DEFAULTS || key === "profile" ? key : `${view}.${key}`;
    else if (message !== lastRefusal) blamed = refusal instanceof Unanswered ? "" : lastEdited;
    lastRefusal = message;
    report(view, message, blamed);
  }

  async function work() {
    while (waiting) {
      const { body } = waiting;
      waiting = undefined;
      out = new AbortController();
      try {
        const answer = await call(path, body, out.signal);
        if (!refused) clear(view);
        lastRefusal = "";
        show(answer, body);
      } catch (error) {
        if (!(error instanceof Refusal)) reportError(error);
        else if (!waiting && !out.signal.aborted) (refused ?? mark)(error);
        if (error instanceof Unanswered && !waiting) lastAsked = "";
      }
      clearTimeout(impatience);
      impatience = 0;
    }
    out = undefined;
    busy(-1);
  }

  /** @param {unknown} body */
  function ask(body) {
    const asked = JSON.stringify(body);
    if (asked === lastAsked) return false;
    lastAsked = asked;
    waiting = { body };
    if (out) impatience ||= window.setTimeout(() => out?.abort(), PATIENCE_MS);
    else {
      busy(1);
      work();
    }
    return true;
  }

  function cancel() {
    waiting = undefined;
    lastAsked = "";
    out?.abort();
  }

  return Object.assign(ask, { cancel });
}

let working = 0;

/** Count work that has begun or ended; `main` is `aria-busy` while any is left. @param {1 | -1} change */
export function busy(change) {
  working += change;
  document.querySelector("main")?.setAttribute("aria-busy", String(working > 0));
}

/** @type {Promise<Record<string, string[]>> | undefined} */
let offered;

/** The names that the page's lists offer. */
export function choices() {
  return (offered ??= call("/page/choices"));
}
