// Writes figures for people. A figure that is not known is a dash.

function format(options) {
  const { format: write } = new Intl.NumberFormat("en", options);
  return (value) => (Number.isFinite(value) ? write(value) : "–");
}

export const decimals = (digits) => format({ minimumFractionDigits: digits, maximumFractionDigits: digits });
export const count = decimals(0);
export const rate = format({ style: "percent", minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
export const share = format({ style: "percent", maximumFractionDigits: 1 });
export const change = format({ style: "percent", minimumFractionDigits: 1, signDisplay: "exceptZero" });
export const factor = (value) => `×${decimals(2)(value)}`;

/** Two decimals, or more for an amount so small that they would hide it. */
export const money = (value) => (value > 0 && value < 0.1 ? format({ maximumSignificantDigits: 3 }) : decimals(2))(value);

/** Every digit that was typed, and at least two decimals. */
export const bid = format({ minimumFractionDigits: 2, maximumFractionDigits: 12 });

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const moment = (seconds) =>
  new Date(1000 * seconds).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
