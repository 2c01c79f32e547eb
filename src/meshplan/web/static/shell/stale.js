/** How an answer that is out of date looks, and that it cannot be copied. */

const DIM_DELAY_MS = 150; // a quicker answer comes without a flicker

/** @type {WeakMap<Element, number>} */
const timers = new WeakMap();

/** An empty reason makes the region current again. @param {HTMLElement} region @param {string} reason @param {boolean} [atOnce] */
export function markStale(region, reason, atOnce) {
  if (reason === (region.dataset.stale ?? "") && !atOnce) return;
  const wasStale = "stale" in region.dataset;
  if (reason) region.dataset.stale = reason;
  else delete region.dataset.stale;
  if (!reason || atOnce) {
    clearTimeout(timers.get(region));
    region.classList.toggle("dimmed", Boolean(reason));
  } else if (!wasStale) {
    timers.set(
      region,
      window.setTimeout(() => region.classList.add("dimmed"), DIM_DELAY_MS),
    );
  }
}

document.addEventListener("copy", (copy) => {
  const selection = getSelection();
  if (!selection?.rangeCount || document.activeElement?.matches("input, textarea")) return;
  const range = selection.getRangeAt(0);
  const stale = [...document.querySelectorAll("[data-stale]")].filter((region) => region.checkVisibility());
  if (stale.some((region) => range.intersectsNode(region))) copy.preventDefault();
});
