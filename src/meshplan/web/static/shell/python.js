/** Calling Python, which does all the arithmetic: on the server, or in a worker where there is no server. */

import { askWorker } from "../site/client.js";
import { pause } from "./dom.js";
import { clear, report } from "./problems.js";

export const RETRY_MS = 1500;

/** Python has said what is wrong with the question. */
export class Refusal extends Error {
  /** @param {string} message @param {string | null} [field] A key of the state. */
  constructor(message, field) {
    super(message);
    this.field = field ?? undefined;
  }
}

/** Python could not be reached, so the same question is worth asking again. */
export class Unreachable extends Refusal {}

/** @param {string} route @param {string} body @param {AbortSignal} [signal] */
async function askServer(route, body, signal) {
  const headers = { "Content-Type": "application/json" };
  try {
    const response = await fetch(`page/${route}`, { method: "POST", headers, body, signal });
    if (response.status !== 500) return await response.json();
  } catch {
    throw new Unreachable("The server does not answer. If it has stopped, run meshplan serve again.");
  }
  throw new Refusal("meshplan failed on this input. Its terminal says why.");
}

const ask = document.documentElement.dataset.python === "worker" ? askWorker : askServer;

/**
 * One question to a route of web/routes.py. Throws a Refusal.
 * @param {string} route @param {unknown} [body] @param {AbortSignal} [signal] @returns {Promise<any>}
 */
export async function call(route, body = {}, signal) {
  const answer = await ask(route, JSON.stringify(body), signal);
  if (answer.error) throw new Refusal(answer.error, answer.field);
  return answer;
}

/** Something that the page cannot do without, so it is asked for until it comes. @param {string} route */
export async function callUntilAnswered(route) {
  for (;;) {
    try {
      const answer = await call(route);
      clear(callUntilAnswered);
      return answer;
    } catch (error) {
      if (!(error instanceof Unreachable)) throw error;
      report(callUntilAnswered, { message: error.message });
      await pause(RETRY_MS);
    }
  }
}
