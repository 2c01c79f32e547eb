/** Formulas on the page: in the text, on hover, and pinned. The server writes them; this only places them. */

import { fill, h } from "../shell/dom.js";
import { follow, refresh, unfollow } from "./answer.js";
import { glyph } from "./prose.js";

/** @typedef {import("./answer.js").Explanation} Explanation */

const MOST_PINNED = 4;
const HOVER_DELAY_MS = 120;
const parser = new DOMParser();

/** `all.dp_math` has the scope `all.`. @param {string} ref */
const scopeOf = (ref) => ref.slice(0, ref.lastIndexOf(".") + 1);

/** Symbol = symbols = values = result. The MathML is the server's own, and holds no user's text. @param {Explanation} formula */
function working({ symbol, symbolic, substituted, shown, terms }) {
  const plain = !terms.length || [terms[0].symbol, substituted?.text].includes(symbolic?.text);
  const forms = [symbol, symbolic, plain ? null : substituted].flatMap((form) => form?.mathml ?? []);
  const [name, ...steps] = parser.parseFromString(forms.join(""), "text/html").body.children;
  const sides = [...(terms.length ? steps : []), h("b", {}, shown)];
  return h(
    "div",
    { class: "working" },
    name,
    sides.map((side) => h("span", {}, h("span", { class: "equals" }, "="), side)),
  );
}

/** A formula set in the text. Any symbol in it opens a card. @param {string} ref */
export function equation(ref) {
  const element = h("div", { class: "equation", "data-scope": scopeOf(ref), "data-equation": ref });
  let shown = "";
  return follow(element, { formulas: [ref] }, ({ formulas }) => {
    const formula = formulas[ref];
    const now = JSON.stringify(formula);
    if (now === shown) return;
    shown = now;
    const focused = element.contains(document.activeElement);
    const caption = h("button", { type: "button", class: "meaning", "data-ref": ref }, formula.meaning);
    fill(element, caption, working(formula));
    if (focused) caption.focus();
  });
}

/** A card follows the state, and can go down into a term and back. @param {string} first @param {() => void} [close] */
function card(first, close) {
  const trail = [first];
  const title = h("h3");
  const body = h("div");
  const back = h(
    "button",
    { type: "button", "aria-label": "Back", onclick: () => go(trail.slice(0, -1)) },
    "←",
  );
  const shut = close && h("button", { type: "button", "aria-label": "Close", onclick: close }, "×");
  const element = h(
    "div",
    {
      class: "formula-card",
      role: close ? "dialog" : "tooltip",
      "aria-label": "Formula",
      tabindex: close && -1,
      hidden: true,
    },
    h("header", {}, back, title, shut),
    body,
  );

  /** @param {Explanation["terms"][number]} term @param {string} scope */
  const row = ({ key, symbol, meaning, shown }, scope) =>
    h(
      "button",
      {
        type: "button",
        class: "term",
        "data-key": key,
        disabled: !close,
        onclick: () => go([...trail, scope + key]),
      },
      glyph(symbol, ""),
      h("span", {}, meaning),
      h("b", {}, shown),
    );

  /** @param {string[]} path */
  function go(path) {
    trail.splice(0, trail.length, ...path);
    const ref = path[path.length - 1];
    let shown = "";
    unfollow(element);
    follow(element, { formulas: [ref] }, ({ formulas }) => {
      const formula = formulas[ref];
      if (JSON.stringify(formula) === shown) return;
      const arriving = !shown;
      shown = JSON.stringify(formula);
      const when = formula.conditions.length > 0 && `When ${formula.conditions.join(" and ")}.`;
      const remark = formula.symbolic ? when : "An input: no formula lies behind it.";
      title.textContent = formula.meaning;
      back.hidden = path.length === 1;
      fill(
        body,
        working(formula),
        remark && h("p", { class: "muted" }, remark),
        formula.terms.map((term) => row(term, scopeOf(ref))),
        !close && h("p", { class: "muted" }, "Click, or press Enter, to pin this and open its terms."),
      );
      element.hidden = false;
      element.dispatchEvent(new Event("drawn"));
      if (arriving && close) element.focus({ preventScroll: true });
    });
    refresh();
  }

  go([first]);
  return element;
}

/** @param {HTMLElement} element @param {Element} anchor */
function placeBy(element, anchor) {
  const { left, top, bottom } = anchor.getBoundingClientRect();
  const { offsetWidth, offsetHeight } = element;
  const below = bottom + offsetHeight + 16 < innerHeight;
  element.style.left = `${Math.max(8, Math.min(left - 16, document.documentElement.clientWidth - offsetWidth - 8))}px`;
  element.style.top = `${below ? bottom + 8 : Math.max(8, top - offsetHeight - 8)}px`;
}

/** The formula that an element stands for, if any. @param {EventTarget | null} target */
function referent(target) {
  const anchor = target instanceof Element ? target.closest("[data-ref], [data-scope] [data-key]") : null;
  if (!anchor) return undefined;
  const scope = anchor.closest("[data-scope]")?.getAttribute("data-scope");
  return { anchor, ref: anchor.getAttribute("data-ref") ?? `${scope}${anchor.getAttribute("data-key")}` };
}

/** Hover shows a card, a click pins it, and a symbol lights up wherever it stands. @param {HTMLElement} root */
export function offerFormulas(root) {
  const dock = root.appendChild(h("div", { class: "dock" }));
  const light = new CSSStyleSheet();
  document.adoptedStyleSheets.push(light);
  /** @type {HTMLElement | undefined} */
  let hovering;
  let delay = 0;

  /** @param {Element | undefined} element */
  function discard(element) {
    if (element) unfollow(element);
    element?.remove();
  }

  function leave() {
    clearTimeout(delay);
    discard(hovering);
    hovering = undefined;
    if (light.cssRules.length) light.replaceSync("");
  }

  /** @param {Event} event */
  function enter({ target }) {
    leave();
    const key =
      target instanceof Element && target.closest('[data-key]:not([data-key=""])')?.getAttribute("data-key");
    if (key) light.replaceSync(`#why [data-key="${key}"] { background: var(--lit); --edge: var(--gold); }`);
    const found = referent(target);
    if (!found) return;
    delay = window.setTimeout(() => {
      const shown = (hovering = root.appendChild(card(found.ref)));
      shown.addEventListener("drawn", () => placeBy(shown, found.anchor));
    }, HOVER_DELAY_MS);
  }

  root.addEventListener(
    "pointerover",
    (event) => event.pointerType === "touch" || event.buttons || enter(event),
  );
  root.addEventListener("focusin", (event) => {
    if (event.target instanceof Element && event.target.matches(":focus-visible")) enter(event);
  });
  root.addEventListener("pointerleave", leave);
  root.addEventListener("focusout", leave);
  window.addEventListener("wheel", leave, { passive: true });
  root.addEventListener("click", ({ target }) => {
    const found = referent(target);
    if (!found) return;
    leave();
    const pinned = card(found.ref, () => {
      discard(pinned);
      if (found.anchor instanceof HTMLElement) found.anchor.focus({ preventScroll: true });
    });
    dock.prepend(pinned);
    discard(dock.children[MOST_PINNED]);
  });
  root.addEventListener("keydown", ({ key, target }) => {
    if (key !== "Escape") return;
    leave();
    const close =
      target instanceof Element && target.closest(".formula-card")?.querySelector("[aria-label=Close]");
    if (close instanceof HTMLElement) close.click();
  });
}
