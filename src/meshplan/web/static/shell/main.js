/** The shell: the bar, and whichever view the state names. A view's code loads when it is first shown. */

import { busy } from "./api.js";
import { buildBar } from "./bar.js";
import { assign, fill, find, h, loadStyle } from "./dom.js";
import { clear, report, showProblems } from "./problems.js";
import { current, link, linkProblem, set, watch } from "./store.js";

/** @typedef {(state: import("./store.js").State) => void} Update */

const VIEWS = { plan: "Plan", why: "Why", budget: "Budget" };

/** @param {string} name @param {string} title */
function view(name, title) {
  const root = h("div", { id: name, class: "view", hidden: true });
  const tab = h("a", {}, title);
  tab.onclick = (click) => {
    if (click.ctrlKey || click.metaKey || click.shiftKey) return;
    click.preventDefault();
    set({ view: name });
  };
  /** @type {Update | undefined} */
  let update;
  let started = false;
  let scrolled = 0;

  async function start() {
    started = true;
    busy(1);
    const [module] = await Promise.all([import(`../${name}/view.js`), loadStyle(`/static/${name}/view.css`)]);
    update = await module.mount(root);
    if (!root.hidden) update?.(current());
    busy(-1);
  }

  /** @param {boolean} active */
  function follow(active) {
    assign(tab, { href: link({ view: name }), "aria-current": active && "page" });
    const arriving = active && root.hidden;
    root.hidden = !active;
    if (!active) return;
    if (arriving) {
      document.title = `${title} · meshplan`;
      document.body.dataset.view = name;
      window.scrollTo(0, scrolled);
      showProblems();
    }
    if (started) update?.(current());
    else start();
  }

  window.addEventListener("scroll", () => root.hidden || (scrolled = window.scrollY), { passive: true });
  return { name, root, tab, follow };
}

const views = Object.entries(VIEWS).map(([name, title]) => view(name, title));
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
  if (linkProblem) report(views, linkProblem);
  else clear(views);
});
busy(1);
await buildBar();
showProblems();
busy(-1);
