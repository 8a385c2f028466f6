"use strict";
// Text from a table reaches the page only as text nodes. The choices live in the address's
// fragment, so that a link shows the same view.

const MAX_GRID_VALUES = 100, MAX_OPTIONS = 1000, MAX_ENTRIES = 50;
const families = JSON.parse(document.getElementById("data").textContent);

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

function readView() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const largest = families.reduce((best, family) => family.entries > best.entries ? family : best);
  const family = families.find(one => one.name === asked.get("family")) ?? largest;
  const named = key => family.columns.find(column => column.name === asked.get(key));
  // By default, the columns that change the result and fill a grid that can still be read.
  const fit = ({values: {length}, tuning}) => length < 2 || length > 24 ? 0 : length + 24 * !tuning;
  const ranked = [...family.columns].sort((a, b) => fit(b) - fit(a));
  const down = named("rows") ?? family.columns.find(c => c.type === "dtype" && !c.tuning && fit(c)) ?? ranked[0];
  const across = named("columns") ?? ranked.find(column => column !== down);
  const filters = new Map(family.columns
      .map(column => [column, column.values.indexOf(asked.get(`where.${column.name}`))])
      .filter(([, code]) => code >= 0));
  return {asked, family, down, across, filters, sizes: family.sizes.find(one => one.label === asked.get("sizes"))};
}

function choice(view, key, label, values, chosen, any) {
  const options = values.filter((value, at) => at < MAX_OPTIONS || value === chosen);
  const select = element("select", {name: key}, ...(any ? [new Option(any)] : []),
                         ...options.map(value => new Option(value, value, false, value === chosen)));
  select.onchange = () => {
    const asked = key === "family" ? new URLSearchParams() : view.asked;
    if (any && select.selectedIndex === 0) asked.delete(key); else asked.set(key, select.value);
    location.hash = asked;
  };
  return element("label", {className: any && chosen !== undefined ? "set" : ""}, label, select);
}

function showControls(view) {
  const {family, filters} = view, focused = document.activeElement.name;
  const names = family.columns.map(column => column.name), sizes = family.sizes.map(one => one.label);
  document.getElementById("axes").replaceChildren(
      choice(view, "family", "Family", families.map(one => one.name), family.name),
      choice(view, "rows", "Rows", names, view.down?.name),
      choice(view, "columns", "Columns", names, view.across?.name),
      ...(sizes.length ? [choice(view, "sizes", "Sizes of the call", sizes, view.sizes?.label, "any")] : []));
  document.getElementById("filters").replaceChildren(...family.columns
      .filter(column => column.values.length > 1)
      .map(column => choice(view, `where.${column.name}`, column.name + (column.tuning ? " (tuning)" : ""),
                            column.values, column.values[filters.get(column)], "any")));
  const active = [...filters].map(([column, code]) => `${column.name}=${column.values[code]}`);
  document.getElementById("filtering").textContent = `Filters: ${active.join(" ") || "none"}`;
  if (focused) document.getElementsByName(focused)[0]?.focus();
}

function entryList(family, rows, heading) {
  const shown = rows.slice(0, MAX_ENTRIES);
  const fields = [{...family.target, name: "target"}, ...family.columns, {...family.guard, name: "guard"}]
      .filter((field, at) => at === 0 || shown.some(row => valueAt(field, row) !== valueAt(field, rows[0])));
  const line = (tag, cells) => element("tr", {}, ...cells.map(cell => element(tag, {}, cell)));
  const part = rows.length > shown.length ? `, the first ${shown.length}` : "";
  return [
    element("p", {}, `${heading}: ${counted(rows.length, "entry", "entries")}${part}`),
    element("table", {}, line("th", [...fields.map(field => field.name), "size"]),
            ...shown.map(row => line("td", [...fields.map(field => valueAt(field, row)), sizeOf(family, [row])]))),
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

function grid(view, device, filtered) {
  const {family} = view, rows = among(filtered, device.rows);
  const down = axisOf(view, view.down), across = axisOf(view, view.across === view.down ? null : view.across);
  const cells = new Map(down.codes.map(code => [code, new Map(across.codes.map(other => [other, []]))]));
  for (const row of rows) cells.get(down.codeOf(row))?.get(across.codeOf(row))?.push(row);
  const entries = element("div", {className: "scroll entries"});
  let holes = 0;
  const cell = (held, heading) => {
    const lacking = among(held, family.withoutBinary).length;
    if (lacking === held.length) {
      holes++;
      return element("td", {className: "hole"}, lacking ? "no binary" : "none");
    }
    const onclick = () => entries.replaceChildren(...entryList(family, held, heading));
    return element("td", {className: "served"}, element(
        "button", {onclick}, held.length.toLocaleString("en"), element("small", {}, sizeOf(family, held))));
  };
  const table = element("table", {className: "grid"},
      element("tr", {}, element("th", {className: "corner"}, `${down.name} \u2193  ${across.name} \u2192`),
              ...across.codes.map(code => element("th", {scope: "col"}, across.label(code)))),
      ...[...cells].map(([code, line]) => element("tr", {}, element("th", {scope: "row"}, down.label(code)),
          ...[...line].map(([other, held]) => cell(held, `${down.label(code)}, ${across.label(other)}`)))));
  const cut = down.cut || across.cut ? ` Only the first ${MAX_GRID_VALUES} values of a column are shown.` : "";
  const total = `${counted(rows.length, "entry", "entries")}${rows.length ? `, ${sizeOf(family, rows)}` : ""}`;
  return element("section", {}, element("h2", {}, device.names.join(", ")),
                 element("p", {}, `${total}. ${counted(holes, "hole", "holes")}.${cut}`),
                 element("div", {className: "scroll"}, table), entries);
}

function show() {
  const view = readView(), {family} = view;
  let rows = [...Array(family.entries).keys()];
  document.getElementById("about").textContent =
      `${family.name} at ${family.pin.slice(0, 12)}: ${counted(rows.length, "entry", "entries")}, ` +
      `${sizeOf(family, rows)}. A cell gives the entries that a device can run and their unpacked size; click it to list them.`;
  for (const [column, code] of view.filters) rows = rows.filter(row => codesOf(column)[row] === code);
  if (view.sizes) rows = among(rows, view.sizes.rows);
  showControls(view);
  document.getElementById("grids").replaceChildren(...family.devices.map(device => grid(view, device, rows)));
}

addEventListener("hashchange", show);
show();
