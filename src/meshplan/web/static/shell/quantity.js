/** Reading a typed number, so that it can be stepped. Python reads the same text for itself. */

/** @type {Record<string, number>} */
const SCALES = {
  "": 1,
  k: 1e3,
  m: 1e6,
  b: 1e9,
  g: 1e9,
  t: 1e12,
  p: 1e15,
  ki: 2 ** 10,
  mi: 2 ** 20,
  gi: 2 ** 30,
  ti: 2 ** 40,
};

/** 70B, 4Mi, 1e22 or 16,384 as a number; anything else as NaN. @param {string} text */
export function parseQuantity(text) {
  const [, digits = "", suffix = ""] = /^\$?(.*?\d\.?) ?([a-z]{0,2})$/.exec(text.trim().toLowerCase()) ?? [];
  const grouped = /^[+-]?[1-9]\d{0,2}([,_ ]\d{3})+(\.\d*)?$/.test(digits);
  return (digits ? Number(grouped ? digits.replace(/[,_ ]/g, "") : digits) : NaN) * (SCALES[suffix] ?? NaN);
}

/** A count too long for its field, such as a budget's tokens, to three figures. The state keeps every digit. @param {string} text */
export function abbreviated(text) {
  return /^\d{10,}$/.test(text) ? quantityText(Number(Number(text).toPrecision(3))) : text;
}

/** The shortest usual way to type a number, without loss: 8192, 4Mi, 15T, 1e22. @param {number} value */
export function quantityText(value) {
  const tidy = (/** @type {number} */ number) => Number(number.toPrecision(12));
  if (Math.abs(value) >= 1e15) return tidy(value).toExponential().replace("e+", "e");
  for (const suffix of ["T", "B", "M", "Gi", "Mi"]) {
    const scaled = tidy(value / (SCALES[suffix.toLowerCase()] ?? 1));
    const short = suffix.endsWith("i") ? Number.isInteger(scaled) : Number(scaled.toPrecision(4)) === scaled;
    if (scaled >= 1 && short) return `${scaled}${suffix}`;
  }
  return String(tidy(value));
}
