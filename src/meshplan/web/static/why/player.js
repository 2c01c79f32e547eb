/** Play, pause and scrub an animation. Nothing moves until it is asked to. */

import { h } from "../shell/dom.js";

const STEPS = 240;

/** @param {string} label @param {number} start From 0 to 1. @param {() => number} seconds @param {() => void} draw */
export function player(label, start, seconds, draw) {
  const slider = h("input", { type: "range", min: 0, max: STEPS, "aria-label": label });
  const button = h("button", { type: "button" }, "Play");
  const state = { progress: start, element: h("div", { class: "player" }, button, slider) };
  let frame = 0;
  slider.valueAsNumber = start * STEPS;

  function pause() {
    cancelAnimationFrame(frame);
    frame = 0;
    button.textContent = "Play";
  }

  function play() {
    const from = state.progress < 1 ? state.progress : 0;
    const began = performance.now();
    const tick = () => {
      state.progress = Math.min(from + (performance.now() - began) / 1000 / seconds(), 1);
      slider.valueAsNumber = state.progress * STEPS;
      draw();
      if (state.progress < 1) frame = requestAnimationFrame(tick);
      else pause();
    };
    button.textContent = "Pause";
    tick();
  }

  button.onclick = () => (frame ? pause() : play());
  slider.oninput = () => {
    pause();
    state.progress = slider.valueAsNumber / STEPS;
    draw();
  };
  return state;
}
