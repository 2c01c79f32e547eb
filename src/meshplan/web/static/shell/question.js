/**
 * A Question keeps one part of the page up to date: it sends a request to Python whenever the state changes.
 * Until the answer for the present state is shown, the part is dimmed and its buttons are disabled.
 */

import { busy, h } from "./dom.js";
import { clear, report } from "./problems.js";
import { call, Refusal, RETRY_MS, Unreachable } from "./python.js";
import { markStale } from "./stale.js";
import { lastEdited } from "./store.js";

const PATIENCE_MS = 200; // a newer question waits this long for a running request, then cancels it
const REST_MS = 250; // this long without input counts as a pause

/**
 * @template T
 * @typedef {object} Options
 * @property {string} view It is asked only while this view shows.
 * @property {string} route
 * @property {() => object | undefined} body The question that the present state asks, if it can be put yet.
 * @property {(answer: T) => void} show
 * @property {HTMLElement[]} regions Where the answer shows.
 * @property {(message: string) => void} [refused] Shows a refusal as the answer. Otherwise it is marked at its field.
 * @property {() => void} [onRefusal] Called when one is marked.
 * @property {HTMLElement} [whenInSight] Makes it wait until this is near, and the input has come to rest.
 * @property {() => object} [extras] Further keys of the body, which ask for more but leave the question the same.
 * @property {number} [patience] In place of PATIENCE_MS.
 */

/** @type {Set<{ revise(): void }>} */
const questions = new Set();
let quietUntil = 0;

/** Bring every question up to date with the state. Later ones may rest on the answers to earlier ones. */
export function reviseAll() {
  for (const each of questions) each.revise();
}

/** Ask nothing until typing pauses. */
export function holdQuestions() {
  quietUntil = performance.now() + REST_MS;
}

/** @template T */
export class Question {
  /** The answer on screen, with the question and the whole request behind it. @type {{ about: string, sent: string, answer?: T } | undefined} */
  #shown;
  /** @type {{ about: string, error: Refusal, field?: string, retryAt: number } | undefined} */
  #failure;
  /** @type {{ since: number, sent: string, controller: AbortController } | undefined} */
  #running;
  /** The present question. @type {string | undefined} */
  #about;
  #changedAt = 0;
  #inSight = true;
  #timer = 0;
  #isBusy = false;
  /** @type {HTMLButtonElement[]} */
  #buttons = [];

  /** @param {Options<T>} options */
  constructor(options) {
    this.options = options;
    questions.add(this);
    if (!options.whenInSight) return;
    this.#inSight = false;
    const watcher = new IntersectionObserver(
      (entries) => {
        this.#inSight = entries.at(-1)?.isIntersecting ?? false;
        this.revise();
      },
      { rootMargin: "200px" },
    );
    watcher.observe(options.whenInSight);
  }

  /** The answer to the present state. An older one is never given out. */
  get answer() {
    return this.#isCurrent ? this.#shown?.answer : undefined;
  }

  /** Whether the present question has been refused. */
  get isRefused() {
    return this.#presentFailure !== undefined && !(this.#presentFailure.error instanceof Unreachable);
  }

  get #isCurrent() {
    return this.#about !== undefined && this.#shown?.about === this.#about;
  }

  get #presentFailure() {
    return this.#failure?.about === this.#about ? this.#failure : undefined;
  }

  /** A button that hands the answer on, and works only while there is one. @param {string} label @param {(answer: T) => void} use */
  button(label, use) {
    const onclick = () => this.answer !== undefined && use(this.answer);
    const button = h("button", { type: "button", disabled: this.answer === undefined, onclick }, label);
    this.#buttons.push(button);
    return button;
  }

  revise() {
    const { view, body, extras } = this.options;
    const asked = document.body.dataset.view === view ? body() : undefined;
    const about = asked && JSON.stringify(asked);
    if (about !== this.#about) this.#changedAt = performance.now();
    this.#about = about;
    clearTimeout(this.#timer);
    const wait = this.#sendIfDue(asked && { ...asked, ...extras?.() });
    if (wait) this.#timer = window.setTimeout(() => this.revise(), wait);
    const isBusy = Boolean(this.#running || (wait && !this.#presentFailure));
    if (isBusy !== this.#isBusy) busy(isBusy ? 1 : -1);
    this.#isBusy = isBusy;
    this.#mark();
  }

  /** One request runs at a time. Returns how long to wait before looking again. @param {object | undefined} body */
  #sendIfDue(body) {
    const { whenInSight, patience = PATIENCE_MS } = this.options;
    const [now, sent] = [performance.now(), body && JSON.stringify(body)];
    if (this.#running && this.#running.sent === sent) return 0;
    const isWanted = sent !== undefined && sent !== this.#shown?.sent && this.#inSight;
    if (this.#running) {
      const left = this.#running.since + patience - now;
      if (isWanted && left > 0) return left;
      this.#running.controller.abort();
      this.#running = undefined;
    }
    if (!isWanted || this.isRefused) return 0;
    const rested = whenInSight ? this.#changedAt + REST_MS : 0;
    const due = Math.max(quietUntil, rested, this.#presentFailure?.retryAt ?? 0);
    if (due > now) return due - now;
    this.#ask(/** @type {string} */ (this.#about), sent, body);
    return 0;
  }

  /** @param {string} about @param {string} sent @param {unknown} body */
  async #ask(about, sent, body) {
    const { route, show, refused } = this.options;
    const controller = new AbortController();
    this.#running = { since: performance.now(), sent, controller };
    const result = await call(route, body, controller.signal).catch((error) => error);
    if (controller.signal.aborted) return;
    this.#running = undefined;
    const isAnswer = !(result instanceof Error);
    if (isAnswer || (refused && !(result instanceof Unreachable))) {
      this.#shown = this.#failure = undefined; // if drawing fails, the half-drawn page is not current
      try {
        if (isAnswer) show(result);
        else refused?.(result.message);
        this.#shown = { about, sent, answer: isAnswer ? result : undefined };
      } catch (error) {
        reportError(error);
        this.#fail(
          about,
          new Refusal("The page could not show this answer. The browser’s console says why."),
        );
      }
    } else {
      this.#fail(about, /** @type {Refusal} */ (result));
      if (this.isRefused) this.options.onRefusal?.();
    }
    reviseAll();
  }

  /** A refusal that names no field is put down to the edit that brought it on. @param {string} about @param {Refusal} error */
  #fail(about, error) {
    const persists = error.message === this.#failure?.error.message;
    const suspect = error instanceof Unreachable ? undefined : persists ? this.#failure?.field : lastEdited;
    this.#failure = { about, error, field: error.field ?? suspect, retryAt: performance.now() + RETRY_MS };
  }

  #mark() {
    const { view, regions, whenInSight } = this.options;
    const failure = this.#about === undefined ? undefined : this.#presentFailure;
    const waits = this.#about !== undefined && !this.#isCurrent;
    const reason = this.#isCurrent ? "" : waits && !failure ? "Updating…" : "Out of date";
    for (const region of regions) markStale(region, reason, Boolean(failure));
    for (const button of this.#buttons) button.disabled = this.answer === undefined;
    const dimmed = Boolean(this.#shown && waits);
    if (failure) report(this, { view, message: failure.error.message, field: failure.field, dimmed });
    else if (waits && !whenInSight) report(this, { view, message: "Working out the answer…", passing: true });
    else clear(this);
  }
}
