/** Figures that Python has made. Plotly loads with the first one, and each is drawn only when in sight. */

import { busy, h, pause } from "./dom.js";
import { RETRY_MS } from "./python.js";
import { markStale } from "./stale.js";

/** @typedef {{ data: object[], layout: { height: number } }} Figure */

/** @type {Promise<any> | undefined} */
let loading;
let queue = Promise.resolve();

/** @returns {Promise<any>} */
function loadPlotly() {
  return new Promise((resolve) => {
    const onload = () => resolve(Reflect.get(window, "Plotly"));
    const onerror = () => (script.remove(), resolve(pause(RETRY_MS).then(loadPlotly)));
    const script = document.head.appendChild(h("script", { src: "plotly.js", onload, onerror }));
  });
}

/** Numbers are painted, and input is heard, between one figure and the next. */
const afterPaint = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));

/**
 * @param {string} label Its accessible name.
 * @param {(customdata: any) => void} [onpick] Called when a point is clicked.
 * @returns {HTMLDivElement & { show(figure: Figure): void }}
 */
export function figure(label, onpick) {
  const element = h("div", { class: "figure", role: "img", "aria-label": label });
  /** @type {Figure | undefined} */
  let newest;
  let drawn = "";
  let drawnFigure = "";
  let inSight = false;
  let queued = false;

  /** Drawing lags behind the answer, and until it has caught up the old picture is out of date. */
  const markOutdated = () =>
    markStale(element, !drawn || drawnFigure === JSON.stringify(newest) ? "" : "Drawing…");

  async function draw() {
    await afterPaint();
    const library = await (loading ??= loadPlotly());
    queued = false;
    const width = element.clientWidth;
    const wanted = JSON.stringify([newest, width]);
    if (!newest || !width || wanted === drawn) return;
    const figureNow = newest;
    const { data, layout } = structuredClone(newest);
    const plot = await library.react(
      element,
      data,
      { dragmode: false, ...layout, width },
      { displayModeBar: false },
    );
    if (!drawn && onpick)
      plot.on(
        "plotly_click",
        (/** @type {any} */ click) => element.closest("[data-stale]") || onpick(click.points[0].customdata),
      );
    drawn = wanted;
    drawnFigure = JSON.stringify(figureNow);
    markOutdated();
  }

  function schedule() {
    if (queued || !inSight || !newest) return;
    queued = true;
    busy(1);
    queue = queue
      .then(draw)
      .catch(reportError)
      .finally(() => busy(-1));
  }

  new IntersectionObserver(
    (entries) => {
      inSight = entries.at(-1)?.isIntersecting ?? false;
      schedule();
    },
    { rootMargin: "100px" },
  ).observe(element);
  new ResizeObserver(schedule).observe(element);
  return Object.assign(element, {
    show(/** @type {Figure} */ next) {
      newest = next;
      markOutdated();
      element.style.height = `${next.layout.height}px`;
      schedule();
    },
  });
}
