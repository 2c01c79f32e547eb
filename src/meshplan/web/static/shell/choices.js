/** What Python offers for each key of the state (web/choices.py). It is loaded before any field is made. */

/**
 * @typedef {object} RecipeField
 * @property {string} name
 * @property {"switch" | "count" | "number" | "one" | "several"} kind
 * @property {string[]} choices
 * @property {boolean} searched Whether it is part of a layout, which the search may choose.
 * @property {"lora" | "experts" | null} needs
 */

/** @type {{ lists: Record<string, string[]>, labels: Record<string, string>, meanings: Record<string, string>, recipe: RecipeField[] }} */
let offered = { lists: {}, labels: {}, meanings: {}, recipe: [] };

export const recipeFields = () => offered.recipe;

/** @param {typeof offered} answer */
export function offer(answer) {
  offered = answer;
}

/** @param {string} key */
export const listOf = (key) => offered.lists[key] ?? [];

/** @param {string} key @returns {string | undefined} */
export const meaningOf = (key) => offered.meanings[key];

/** @param {string} key */
export const labelOf = (key) => offered.labels[key] ?? key.replace(/.*\./, "").slice(0, 40);
