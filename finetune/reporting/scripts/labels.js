// The kinds of label (class, tags, number): how each is displayed, serialized and parsed from typed text.
const MAX_OPTIONS = 12;
const MIN_TYPO_LENGTH = 4; // shorter names are often one edit apart
// Punctuation at either end or between digits is significant: "C++", "A-", "1.5".
const INNER_PUNCTUATION = /(?<=\p{L})[\s\p{P}]+(?=[\p{L}\p{N}])|(?<=\p{N})[\s\p{P}]+(?=\p{L})/gu;

const parseTags = (label) => label.split(";").filter(Boolean).sort();
const normalizeName = (name) =>
  name.toLowerCase().normalize("NFD").replace(/[\u0300-\u036f]/g, "").replace(INNER_PUNCTUATION, "");

// Whether one insertion, deletion, substitution or transposition turns `a` into `b`.
function isOneEditApart(a, b) {
  let start = 0;
  while (start < a.length && a[start] === b[start]) start++;
  const [x, y] = [a.slice(start), b.slice(start)];
  return x.slice(1) === y || x === y.slice(1) || x.slice(1) === y.slice(1) || x[1] + x[0] + x.slice(2) === y;
}

// Return the `names` that spell, begin with or contain `text`, then `text` as a new name, then likely typos of it.
function findMatches(names, text) {
  const [lower, query] = [text.toLowerCase(), normalizeName(text)];
  const predicates = [
    (name) => name === text,
    (name) => name.toLowerCase() === lower,
    (name) => normalizeName(name) === query,
    (name) => name.toLowerCase().startsWith(lower),
    (name) => name.toLowerCase().includes(lower) || normalizeName(name).includes(query),
  ];
  const matches = [...new Set(predicates.flatMap((predicate) => names.filter(predicate)))].slice(0, MAX_OPTIONS);
  if (!text || names.some(predicates[1])) return matches;
  const typos = query.length < MIN_TYPO_LENGTH ? [] : names.filter((name) => isOneEditApart(normalizeName(name), query));
  return [...new Set([...matches, text, ...typos.slice(0, MAX_OPTIONS)])];
}

// An option is { text, values, isExact }. `isExact` means that the typed text can mean nothing else.
function createNameOptions(names, text, precedingNames = []) {
  return findMatches(names, text).map((match, _, matches) => {
    const values = [...precedingNames, match];
    const isExact = matches.length === 1 || (names.includes(match) && normalizeName(match) === normalizeName(text));
    return { text: values.map((name) => (names.includes(name) ? name : `new: ${name}`)).join(" + "), values, isExact };
  });
}

// Split at semicolons. Commas, bars and spaces also separate tags, unless they are part of a known one.
function splitTags(names, text) {
  const known = new Set(names.map(normalizeName));
  const splitPart = (part) => {
    if (known.has(normalizeName(part)) || names.some((name) => name.toLowerCase().includes(part.toLowerCase()))) return part;
    if (/[,|]/.test(part)) return part.split(/[,|]/);
    const words = part.split(/\s+/);
    return words.every((word) => known.has(normalizeName(word))) ? words : part;
  };
  const trimParts = (parts) => parts.map((part) => part.trim()).filter(Boolean);
  return trimParts(trimParts(text.split(";")).flatMap(splitPart));
}

// A comma is a decimal separator, except before three digits, where it could also mark thousands.
function parseNumber(text) {
  const number = text.replace("\u2212", "-").replace(/,(?!\d{3}$)/, ".");
  return /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(number) ? Number(number) : NaN;
}

function describeImplausibleNumber(number) {
  const { minimum, maximum, low, high, decimals } = data.value_range;
  if (number < low || number > high) return `The labels range from ${minimum} to ${maximum}.`;
  return decimals === 0 && !Number.isInteger(number) ? "All labels are whole numbers." : "";
}

// `parseInput` returns the options for the typed text, and `error` if none of them may be preselected.
const labelKind = {
  formatLabel: String,
  serializeLabel: String,
  normalizeLabel: String,
  getSuggestion: (issue) => issue.suggested,
  listNames: (label) => [label],
  ...{
    class: {
      hint: "Type to search; ↑ ↓ choose, Enter confirms, Esc cancels.",
      parseInput: (names, text) => ({ options: createNameOptions(names, text), error: text ? "" : "Type or choose a class." }),
    },
    tags: {
      hint: "Enter adds or removes the tag that you type; commas separate several. OK, or Enter on an empty box, finishes.",
      isMultiple: true,
      formatLabel: (label) => parseTags(label).join(", ") || "no tags",
      // A list reads the same whatever separator the user's table has, and an empty one is not a blank.
      serializeLabel: (label) => JSON.stringify(parseTags(label)),
      normalizeLabel: (label) => parseTags(label).join(";"),
      listNames: parseTags,
      parseInput(names, text) {
        const tags = splitTags(names, text);
        const last = tags.pop();
        const findSpelling = (tag) => findMatches(names, tag).find((name) => normalizeName(name) === normalizeName(tag));
        return { options: last ? createNameOptions(names, last, tags.map(findSpelling)) : [] };
      },
    },
    number: {
      hint: "Type a number; Enter confirms, Esc cancels.",
      formatLabel: (label) => String(Number(label)),
      normalizeLabel: (label) => String(Number(label)),
      getSuggestion(issue) {
        const { minimum, maximum, decimals } = data.value_range;
        return String(Number(Math.min(Math.max(issue.suggested, minimum), maximum).toFixed(decimals)));
      },
      parseInput(_, text) {
        const number = parseNumber(text);
        if (!Number.isFinite(number)) return { options: [], error: "That is not a number. Write it like 1250.5." };
        const error = describeImplausibleNumber(number);
        return { options: [{ text: error ? `Use ${number} anyway` : String(number), values: [String(number)], isExact: true }], error };
      },
    },
  }[data.editor],
};
