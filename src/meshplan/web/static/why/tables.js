/** Every preset and chip as the roofline sees it: sort by a column, load a row, read a figure's source. */

import { assign, fill, h } from "../shell/dom.js";
import { Question } from "../shell/question.js";
import { current, set, watch } from "../shell/store.js";
import { glyph, panel } from "./prose.js";

/**
 * @typedef {{ basis: string, url?: string, note?: string }} Source
 * @typedef {{ name: string, url: string | null, cells: Record<string, { value: number, text: string, source: Source | null }> }} Row
 * @typedef {Record<string, [label: string, symbol?: string]>} Columns
 */

/** @type {Columns} */
const MODEL_COLUMNS = {
  hidden: ["Width", "D"],
  ffn: ["Feed-forward", "F"],
  layers: ["Layers", "L"],
  experts: ["Experts", "E"],
  active_experts: ["Active", "k"],
  active_width: ["Active width", "k·F"],
  sparsity: ["Sparsity", "E/k"],
  params: ["Rough size", "P"],
  counted: ["Counted"],
};
/** @type {Columns} */
const HARDWARE_COLUMNS = {
  peak_flops: ["Peak", "C"],
  link_bandwidth: ["Fast link", "W"],
  network_bandwidth: ["Network", "W_out"],
  domain: ["Domain", "G"],
  hbm_bytes: ["Memory"],
  alpha: ["Ridge", "α"],
  flops_factor: ["Sustained", "C"],
  link_factor: ["Sustained", "W"],
  network_factor: ["Sustained", "W_out"],
};

/** @param {string} url @param {string} text */
const outward = (url, text) => h("a", { href: url, target: "_blank", rel: "noreferrer" }, text);

/** @param {"model" | "hardware"} key @param {Row[]} rows @param {Columns} columns @param {HTMLElement} citation */
function table(key, rows, columns, citation) {
  /** @param {Row} row @param {string} column */
  function cell({ name, cells }, column) {
    const { text, source } = cells[column];
    if (!source) return h("td", { class: "number" }, text);
    const cite = () =>
      fill(
        citation,
        h("b", {}, `${name}, ${columns[column][0].toLowerCase()} ${text}: `),
        `${source.basis}${source.note ? `; ${source.note}` : ""}. `,
        source.url &&
          outward(
            source.url,
            `Source: ${new URL(source.url).host}${new URL(source.url).pathname.split("/", 3).join("/")}`,
          ),
      );
    const button = h(
      "button",
      { type: "button", class: "cited", onclick: cite, onfocus: cite },
      source.basis === "estimated" && "~",
      text,
    );
    return h("td", { class: "number" }, button);
  }

  const lines = new Map(
    rows.map((row) => {
      const onclick = (/** @type {Event} */ { target }) =>
        target instanceof Element && !target.closest("a, .cited") && set({ [key]: row.name });
      const line = h(
        "tr",
        { onclick },
        h("th", { scope: "row" }, h("button", { type: "button" }, row.name)),
        Object.keys(columns).map((column) => cell(row, column)),
        key === "model" && h("td", {}, row.url && outward(row.url, "config")),
      );
      return [row, line];
    }),
  );
  const body = h("tbody", {}, [...lines.values()]);

  /** @param {string} column @param {[string, string?]} title */
  function header(column, [label, symbol]) {
    const sort = () => {
      const way = element.ariaSort === "ascending" ? -1 : 1;
      for (const each of headers)
        assign(each, { "aria-sort": each === element && (way > 0 ? "ascending" : "descending") });
      const order = (/** @type {Row} */ one, /** @type {Row} */ other) =>
        way *
        (column ? one.cells[column].value - other.cells[column].value : one.name.localeCompare(other.name));
      fill(
        body,
        rows.toSorted(order).map((row) => lines.get(row)),
      );
    };
    const button = h("button", { type: "button", onclick: sort }, label, symbol && [" ", glyph(symbol)]);
    const element = h("th", { scope: "col", class: column && "number" }, button);
    return element;
  }

  const headers = [
    header("", ["Name"]),
    ...Object.entries(columns).map(([column, title]) => header(column, title)),
  ];
  watch(() => {
    for (const [row, line] of lines) assign(line, { "aria-current": row.name === current()[key] && "true" });
  });
  return h(
    "table",
    { "data-table": key },
    h("thead", {}, h("tr", {}, headers, key === "model" && h("th", {}, "Source"))),
    body,
  );
}

export function referenceTables() {
  const [models, chips] = [h("div", { class: "scroll sheet" }), h("div", { class: "scroll sheet" })];
  const citation = h(
    "p",
    { class: "muted citation", role: "status" },
    "Click a figure for its source. ~ marks an estimate.",
  );
  const element = h(
    "div",
    { class: "beat whole" },
    panel("Models", null, models),
    panel("Hardware", null, chips, citation),
  );
  new Question({
    view: "why",
    route: "why/tables",
    body: () => ({}),
    regions: [],
    whenInSight: element,
    show(/** @type {Record<string, Row[]>} */ rows) {
      fill(models, table("model", rows.models, MODEL_COLUMNS, citation));
      fill(chips, table("hardware", rows.hardware, HARDWARE_COLUMNS, citation));
      for (const sheet of [models, chips]) {
        const chosen = sheet.querySelector("[aria-current]");
        if (chosen instanceof HTMLElement) sheet.scrollTop = chosen.offsetTop - sheet.clientHeight / 2;
      }
    },
  });
  return element;
}
