"use strict";
// Text from a table reaches the page only as text nodes. The choices live in the address's
// fragment, so that a link shows the same view.

const MAX_GRID_VALUES = 100, MAX_OPTIONS = 1000, PAGE_ENTRIES = 50;
const families = JSON.parse(document.getElementById("data").textContent);
for (const family of families) {
  const lines = text => text.split("\n").map(line => line.trim());
  family.symbols = lines(family.symbols);
  family.blobs = lines(family.blobs).map(line => line ? line.split(/ +/).map(Number) : []);
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function decode(base64) {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

function codesOf(field) {
  if (!field.codes) {
    const planes = field.planes.map(decode);
    field.codes = new Uint32Array(planes[0]);
    planes.forEach((plane, at) => at && plane.forEach((byte, row) => field.codes[row] |= byte << 8 * at));
  }
  return field.codes;
}

const valueAt = (field, row) => field.values[codesOf(field)[row]];
const counted = (count, one, many) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const wrapping = text => text.length > 30 && text.includes(" ") ? {className: "phrase"} : {};

const decoded = new Map();

function among(rows, base64) {
  if (!decoded.has(base64)) decoded.set(base64, decode(base64));
  const bits = decoded.get(base64);
  return rows.filter(row => bits[row >> 3] >> (row & 7) & 1);
}

// Entries may share a blob, which counts once.
function sizeOf(family, rows) {
  let bytes = 0;
  for (const blob of new Set(rows.flatMap(row => family.blobs[row]))) bytes += family.blobBytes[blob];
  const [unit, scale] = [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]].find(([, least]) => bytes >= least) ?? [];
  return unit ? `${(bytes / scale).toFixed(1)} ${unit}` : bytes ? `${bytes} B` : "no binaries";
}

const floorDivide = (a, b) => a / b - BigInt(a % b !== 0n && (a < 0n) !== (b < 0n));

function shiftCount(count) {
  if (count < 0n) throw new RangeError("negative shift");
  return count < 64n ? count : 64n;
}

const OPERATORS = new Map(Object.entries({
  "+": (a, b) => a + b, "-": (a, b) => a - b, "*": (a, b) => a * b, "//": floorDivide,
  "%": (a, b) => a - b * floorDivide(a, b), cdiv: (a, b) => -floorDivide(-a, b),
  min: (a, b) => a < b ? a : b, max: (a, b) => a > b ? a : b,
  "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b,
  "==": (a, b) => a === b, "!=": (a, b) => a !== b,
  "&": (a, b) => a & b, "|": (a, b) => a | b, "^": (a, b) => a ^ b,
  "<<": (a, b) => a << shiftCount(b), ">>": (a, b) => a >> shiftCount(b),
  next_power_of_2: a => a > 1n ? 1n << BigInt((a - 1n).toString(2).length) : 1n,
}));

// It follows kernel_meta.expression.evaluate, and the tests compare the two.
function evaluate([operator, first, ...rest], sizes) {
  if (operator === "number") return BigInt(first);
  if (operator === "size") {
    if (!sizes.has(first)) throw new ReferenceError(first);
    return sizes.get(first);
  }
  const left = evaluate(first, sizes);
  if (operator === "if") return evaluate(rest[left ? 0 : 1], sizes);
  const result = BigInt(OPERATORS.get(operator)(left, evaluate(rest[0], sizes)));
  if (result !== BigInt.asIntN(64, result)) throw new RangeError("overflow");
  return result;
}

// A guard that needs another size may yet pass. One that divides by zero or overflows does not.
function mayPass(tree, sizes) {
  try {
    return evaluate(tree, sizes) !== 0n;
  } catch (error) {
    return !(error instanceof RangeError);
  }
}

function readSizes(family, text, problems) {
  const sizes = new Map();
  for (const word of text.replace(/\s*=\s*/g, "=").split(/\s+|[,;](?=\D)/).filter(Boolean)) {
    const [, name = family.sizes.length === 1 && family.sizes[0], digits] = /^(?:(\w+)=)?(-?\d+)$/.exec(word) ?? [];
    if (digits && family.sizes.includes(name)) sizes.set(name, BigInt(digits));
    else problems.push(`Cannot read the size "${word}". Write NAME=NUMBER; the guards use ${family.sizes.join(", ") || "no size"}.`);
  }
  return sizes;
}

function readView() {
  const asked = new URLSearchParams(location.hash.slice(1)), problems = [];
  const find = (list, name, what) => {
    const found = list.find(one => one.name === name);
    if (!found && name !== null) problems.push(`There is no ${what} "${name}".`);
    return found;
  };
  const largest = families.reduce((best, family) => family.entries > best.entries ? family : best);
  const family = find(families, asked.get("family"), "family") ?? largest;
  const named = name => find(family.columns, name, "column");
  // By default, the columns that change the result and fill a grid that can still be read.
  const fit = ({values: {length}, tuning}) => length < 2 || length > 24 ? 0 : length + 24 * !tuning;
  const ranked = [...family.columns].sort((a, b) => fit(b) - fit(a));
  // Phrases make no grid, so such a family starts as a list by its first column.
  const alone = family.hasPhrases ? family.columns[0] : undefined;
  const down = named(asked.get("rows")) ?? alone ?? family.columns.find(c => c.type === "dtype" && !c.tuning && fit(c)) ?? ranked[0];
  const across = named(asked.get("columns")) ?? alone ?? ranked.find(column => column !== down);
  const filters = new Map();
  for (const [key, value] of asked) {
    const column = key.startsWith("where.") && named(key.slice("where.".length));
    if (column && column.values.includes(value)) filters.set(column, column.values.indexOf(value));
    else if (column) problems.push(`No entry has ${column.name}=${value}.`);
  }
  const sizes = readSizes(family, asked.get("sizes") ?? "", problems);
  const passing = family.guardTrees.map(tree => !sizes.size || mayPass(tree, sizes));
  return {asked, family, down, across, filters, passing, problems};
}

// Changes some keys of the address. A null deletes its key.
function go(changes, asked = new URLSearchParams(location.hash.slice(1))) {
  for (const [key, value] of Object.entries({open: null, page: null, ...changes})) {
    if (value === null) asked.delete(key); else asked.set(key, value);
  }
  location.hash = asked;
  show();
}

function control(key, label, values, any, placeholder = "any") {
  const field = values && values.length <= MAX_OPTIONS
      ? element("select", {name: key}, ...(any ? [new Option("any")] : []), ...values.map(value => new Option(value, value)))
      : element("input", {name: key, placeholder, autocomplete: "off"});
  field.onchange = () => {
    const isAny = field.options ? any && field.selectedIndex === 0 : !field.value.trim();
    go({[key]: isAny ? null : field.value}, key === "family" ? new URLSearchParams() : undefined);
  };
  return element("label", {}, label, field);
}

let controlled;

// They are made once for a family, since a control that is replaced forgets what is being typed.
function showControls({asked, family, down, across}) {
  if (controlled !== family) {
    const names = family.columns.map(column => column.name);
    const example = family.sizes.map(name => `${name}=128`).join(" ");
    const axes = document.getElementById("axes");
    if (!controlled) axes.append(control("family", "Family", families.map(one => one.name)));
    while (axes.children.length > 1) axes.lastChild.remove();
    axes.append(control("rows", "Rows", names), control("columns", "Columns", names),
                ...(example ? [control("sizes", "Sizes of the call", null, true, `such as ${example}`)] : []));
    document.getElementById("filters").replaceChildren(...family.columns
        .filter(column => column.values.length > 1)
        .map(column => control(`where.${column.name}`, column.name + (column.tuning ? " (tuning)" : ""), column.values, true)));
    controlled = family;
  }
  const chosen = new Map([...asked, ["family", family.name], ["rows", down?.name], ["columns", across?.name]]);
  for (const field of document.getElementById("controls").elements) {
    const value = chosen.get(field.name), isFilter = /^(where\.|sizes$)/.test(field.name);
    if (field.options && value === undefined) field.selectedIndex = 0;
    else if (field.value !== (value ?? "")) field.value = value ?? "";
    field.parentElement.className = isFilter && value !== undefined ? "set" : "";
  }
  const active = [...asked].filter(([key]) => key.startsWith("where.")).map(([key, value]) => `${key.slice(6)}=${value}`);
  document.getElementById("filtering").textContent = `Filters: ${active.join(" ") || "none"}`;
}

function valuesAmong(field, rows, limit = 6) {
  const values = [...new Set(rows.map(row => valueAt(field, row)))];
  return values.slice(0, limit).join(", ") + (values.length > limit ? ", ..." : "");
}

// Takes away one demand after another from all the entries of a cell, and names the one that leaves none.
function whyHole({family, filters, passing}, device, rows) {
  const steps = [
    [rows => among(rows, device.targetRows), rows => `Its entries are built for ${valuesAmong(family.target, rows)} only.`],
    [rows => among(rows, device.rows), () => "Its entries need more shared memory than this device has."],
    ...[...filters].map(([column, code]) => [
      rows => rows.filter(row => codesOf(column)[row] === code),
      rows => `Its entries have ${column.name}=${valuesAmong(column, rows)}, not ${column.values[code]}.`]),
    [rows => rows.filter(row => passing[codesOf(family.guard)[row]]), rows => `Its entries need ${valuesAmong(family.guard, rows)}.`],
  ];
  if (!rows.length) return "No entry has these values, for any device.";
  for (const [keep, reason] of steps) {
    const kept = keep(rows);
    if (!kept.length) return reason(rows);
    rows = kept;
  }
  return "Its entries were listed by their source, but published without their files.";
}

function entryList({family, asked}, rows, key) {
  const pages = Math.ceil(rows.length / PAGE_ENTRIES), page = Math.max(Math.min(parseInt(asked.get("page")) || 1, pages), 1);
  const start = (page - 1) * PAGE_ENTRIES, shown = rows.slice(start, start + PAGE_ENTRIES);
  const all = [family.target, ...family.columns, family.guard];
  const fields = all.filter((field, at) => at === 0 || rows.some(row => codesOf(field)[row] !== codesOf(field)[rows[0]]));
  const shared = all.filter(field => !fields.includes(field) && valueAt(field, rows[0]) !== "");
  const line = (tag, cells) => element("tr", {}, ...cells.map(cell => element(tag, wrapping(cell), cell)));
  const turn = (label, to) => element("button", {id: label, disabled: to < 1 || to > pages, onclick: () => go({open: key, page: to})}, label);
  return [
    element("p", {className: "shared"}, `All have: ${shared.map(field => `${field.name}=${valueAt(field, rows[0])}`).join(family.hasPhrases ? "; " : " ") || "nothing alike"}`),
    ...(pages > 1 ? [turn("Previous", page - 1), turn("Next", page + 1), `${start + 1} to ${start + shown.length} of ${rows.length}`] : []),
    element("div", {className: "scroll"}, element("table", {},
        line("th", [...fields.map(field => field.name), "size", "kernel"]),
        ...shown.map(row => line("td", [...fields.map(field => valueAt(field, row)), sizeOf(family, [row]), family.symbols[row]])))),
  ];
}

// A family may have fewer than two columns.
function axisOf(view, column) {
  if (!column) return {name: "", codes: [0], label: () => "all", codeOf: () => 0};
  const all = view.filters.has(column) ? [view.filters.get(column)] : [...column.values.keys()];
  const codes = codesOf(column);
  return {name: column.name, codes: all.slice(0, MAX_GRID_VALUES), cut: all.length > MAX_GRID_VALUES,
          label: code => column.values[code], codeOf: row => codes[row]};
}

function grid(view, device, everything, filtered) {
  const {family, asked} = view, rows = among(filtered, device.rows);
  const down = axisOf(view, view.down), across = axisOf(view, view.across === view.down ? null : view.across);
  const byCell = rows => {
    const cells = new Map(down.codes.map(code => [code, new Map(across.codes.map(other => [other, []]))]));
    for (const row of rows) cells.get(down.codeOf(row))?.get(across.codeOf(row))?.push(row);
    return cells;
  };
  const cells = byCell(rows), unfiltered = byCell(everything), opened = [];
  let holes = 0;
  const cell = (code, other, held) => {
    const key = JSON.stringify([device.names[0], down.label(code), across.label(other)]), isOpen = asked.get("open") === key;
    const isHole = among(held, family.withoutBinary).length === held.length;
    const title = isHole ? whyHole(view, device, unfiltered.get(code).get(other)) : "";
    holes += isHole;
    if (isOpen) {
      const heading = `${down.label(code)}, ${across.label(other)}: ${counted(held.length, "entry", "entries")}. ${title}`;
      opened.push(element("div", {className: "entries"}, element("p", {}, heading), ...(held.length ? entryList(view, held, key) : [])));
    }
    const label = isHole ? [held.length ? "no binary" : "none"] : [held.length.toLocaleString("en"), element("small", {}, sizeOf(family, held))];
    return element("td", {className: isHole ? "hole" : "served", title},
                   element("button", {id: key, ariaExpanded: isOpen, onclick: () => go({open: isOpen ? null : key})}, ...label));
  };
  const table = element("table", {className: "grid"},
      element("tr", {}, element("th", {className: "corner"}, `${down.name} \u2193  ${across.name} \u2192`),
              ...across.codes.map(code => element("th", {scope: "col", ...wrapping(across.label(code))}, across.label(code)))),
      ...[...cells].map(([code, line]) => element("tr", {}, element("th", {scope: "row"}, down.label(code)),
          ...[...line].map(([other, held]) => cell(code, other, held)))));
  const cut = down.cut || across.cut ? ` Only the first ${MAX_GRID_VALUES} values of a column are shown; filter to see another.` : "";
  const total = `${counted(rows.length, "entry", "entries")}${rows.length ? `, ${sizeOf(family, rows)}` : ""}`;
  return element("section", {}, element("h2", {}, device.names.join(", ")),
                 element("p", {}, `${total}. ${counted(holes, "hole", "holes")}.${cut}`),
                 element("div", {className: "scroll"}, table), ...opened);
}

function unserved(family, device, everything) {
  const why = among(everything, device.targetRows).length
      ? "each needs more shared memory than the device has" : `the family is built for ${family.target.values.join(", ")} only`;
  return element("div", {className: "unserved"}, element("h2", {}, device.names.join(", ")), element("p", {}, `No kernels: ${why}.`));
}

let shownHash;

function show() {
  if (shownHash === location.hash) return;
  shownHash = location.hash;
  const view = readView(), {family, problems, passing} = view, everything = [...Array(family.entries).keys()];
  document.getElementById("about").textContent =
      `${family.name} at ${family.pin.slice(0, 12)}: ${counted(everything.length, "entry", "entries")}, ${sizeOf(family, everything)}. ` +
      "A cell gives the entries that a device can run and their unpacked size. Click it to list them, or to see why it has none.";
  let rows = everything.filter(row => passing[codesOf(family.guard)[row]]);
  for (const [column, code] of view.filters) rows = rows.filter(row => codesOf(column)[row] === code);
  showControls(view);
  // Counts that ignored a part of the link would mislead, so none are shown.
  const reset = () => go({family: family.name}, new URLSearchParams());
  document.getElementById("problems").replaceChildren(...problems.map(text => element("p", {}, text)),
      ...(problems.length ? [element("button", {onclick: reset}, "Clear the choices")] : []));
  const grids = document.getElementById("grids"), focused = document.activeElement.id;
  const scrolled = [...grids.querySelectorAll(".grid")].map(table => table.parentElement.scrollLeft);
  grids.replaceChildren(...(problems.length ? [] : family.devices).map(device =>
      among(everything, device.rows).length ? grid(view, device, everything, rows) : unserved(family, device, everything)));
  grids.querySelectorAll(".grid").forEach((table, at) => table.parentElement.scrollLeft = scrolled[at] ?? 0);
  if (focused) document.getElementById(focused)?.focus({preventScroll: true});
  grids.querySelector(".entries")?.scrollIntoView({block: "nearest"});
}

document.getElementById("controls").onsubmit = event => event.preventDefault();
addEventListener("hashchange", show);
show();
