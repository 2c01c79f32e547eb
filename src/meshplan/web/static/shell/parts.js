/** The parts of a report (charts/page.py), on the page. */

import { fill, h } from "./dom.js";
import { figure } from "./figure.js";

/** @typedef {{ label: string, value: string, detail: string }} Fact */
/** @typedef {{ headers: string[], rows: string[][], left: number }} Table */
/** @typedef {{ title?: string, caption?: string, figure?: import("./figure.js").Figure | null, table?: Table | null }} Content */

/** @param {Fact[]} facts */
export function factList(facts) {
  return facts.map(({ label, value, detail }) =>
    h("div", {}, h("dt", {}, label), h("dd", {}, value, h("small", {}, detail))),
  );
}

/** @param {string} verdict */
export function verdictBadge(verdict) {
  return h(
    "span",
    { class: `badge ${{ fits: "good", tight: "warn", "no verdict": "warn" }[verdict] ?? "bad"}` },
    verdict,
  );
}

/** @param {Table} content */
export function table({ headers, rows, left }) {
  /** @param {"th" | "td"} tag @param {string[]} cells */
  const row = (tag, cells) =>
    h(
      "tr",
      {},
      cells.map((cell, column) => h(tag, { class: column >= left && "number" }, cell)),
    );
  return h(
    "table",
    {},
    h("thead", {}, row("th", headers)),
    h(
      "tbody",
      {},
      rows.map((cells) => row("td", cells)),
    ),
  );
}

/** Terms with their meanings. @param {Record<string, string | undefined>} meanings */
export function keyList(meanings) {
  const entries = Object.entries(meanings).map(([term, text]) => h("li", {}, h("b", {}, term), ` ${text}`));
  return h("ul", { class: "key" }, entries);
}

/** @param {readonly string[]} texts */
export function listItems(texts) {
  return texts.map((text) => h("li", {}, text));
}

/**
 * A titled card that shows a table, a figure or both. `tools` is a place for its buttons.
 * @param {string} title @param {(customdata: any) => void} [onpick]
 */
export function card(title, onpick) {
  const caption = h("p", { class: "muted" });
  const tools = h("div", { class: "tools" });
  const rows = h("div", { class: "scroll", hidden: true });
  const drawing = Object.assign(figure(title, onpick), { hidden: true });
  const body = h("div", { class: "card-body" }, rows, drawing);
  const head = h("header", {}, h("div", {}, h("h3", {}, title), caption), tools);
  return Object.assign(h("section", { class: "card", "aria-label": title }, head, body), {
    tools,
    body,
    show(/** @type {Content} */ content) {
      caption.textContent = content.caption ?? "";
      rows.hidden = !content.table;
      drawing.hidden = !content.figure;
      if (content.table) fill(rows, table(content.table));
      if (content.figure) drawing.show(content.figure);
    },
  });
}

/** A grid of cards that keeps each one from answer to answer, so that figures do not flicker. */
export function cardGrid() {
  /** @type {Map<string, ReturnType<typeof card>>} */
  const cards = new Map();
  const element = h("div", { class: "grid" });
  return Object.assign(element, {
    show(/** @type {Content[]} */ contents) {
      const wanted = contents.map((content) => {
        const { title = "" } = content;
        const kept = cards.get(title) ?? card(title);
        cards.set(title, kept);
        kept.show(content);
        return kept;
      });
      const same =
        wanted.length === element.children.length &&
        wanted.every((each, at) => each === element.children[at]);
      if (!same) fill(element, wanted);
    },
  });
}
