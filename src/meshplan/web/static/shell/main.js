/** The shell: the bar, and whichever view the state names. A view is built when it is first shown. */

import { mount as mountBudget } from "../budget/view.js";
import { mount as mountPlan } from "../plan/view.js";
import { mount as mountWhy } from "../why/view.js";
import { buildBar } from "./bar.js";
import { offer } from "./choices.js";
import { assign, busy, fill, find, h } from "./dom.js";
import { clear, report, showProblems } from "./problems.js";
import { callUntilAnswered } from "./python.js";
import { reviseAll } from "./question.js";
import { link, linkProblem, set, watch } from "./store.js";

/** @param {string} name @param {string} title @param {(root: HTMLElement) => unknown} mount */
function view(name, title, mount) {
  const root = h("div", { id: name, class: "view", hidden: true });
  const tab = h("a", {}, title);
  tab.onclick = (click) => {
    if (click.ctrlKey || click.metaKey || click.shiftKey) return;
    click.preventDefault();
    set({ view: name });
  };
  let started = false;
  let scrolled = 0;

  async function start() {
    started = true;
    busy(1);
    await mount(root);
    reviseAll();
    busy(-1);
  }

  /** @param {boolean} active */
  function follow(active) {
    assign(tab, { href: link({ view: name }), "aria-current": active && "page" });
    const arriving = active && root.hidden;
    root.hidden = !active;
    if (!arriving) return;
    document.title = `${title} · meshplan`;
    document.body.dataset.view = name;
    window.scrollTo(0, scrolled);
    showProblems();
    if (!started) start();
  }

  window.addEventListener("scroll", () => root.hidden || (scrolled = window.scrollY), { passive: true });
  return { name, root, tab, follow };
}

busy(1);
offer(await callUntilAnswered("choices"));
buildBar();
const views = [
  view("plan", "Plan", mountPlan),
  view("why", "Why", mountWhy),
  view("budget", "Budget", mountBudget),
];
fill(
  find("nav"),
  views.map(({ tab }) => tab),
);
fill(
  find("main"),
  views.map(({ root }) => root),
);
watch((state) => {
  const chosen = views.find(({ name }) => name === state.view) ?? views[0];
  for (const each of views) if (each !== chosen) each.follow(false);
  chosen?.follow(true);
  if (linkProblem) report(views, { message: linkProblem, closable: true });
  else clear(views);
  // After every listener, so that the fields that a refusal is marked at have followed the state.
  queueMicrotask(reviseAll);
});
busy(-1);
