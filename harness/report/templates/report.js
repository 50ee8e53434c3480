"use strict";

function setUpFilter(table) {
  const [filter, notable, count, more] = ["filter", "notable", "count", "more"].map((id) =>
    document.getElementById(id),
  );
  const rows = Array.from(table.tBodies[0].rows);
  const page = Number(table.dataset.page);
  let texts = null;
  let limit = page;

  function matcher(word) {
    const negated = word.length > 1 && word.startsWith("-");
    const literal = word.slice(negated ? 1 : 0).replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
    // A whole number, as with -k: ranks=2 must not find ranks=256.
    const pattern = new RegExp(literal + (/=\d+$/.test(word) ? "(?![\\d.])" : ""), "i");
    return (text) => pattern.test(text) !== negated;
  }

  function update() {
    const tests = filter.value.split(/\s+/).filter(Boolean).map(matcher);
    if (tests.length && !texts) {
      texts = rows.map((row) => Array.from(row.cells, (cell) => cell.textContent).join(" "));
    }
    let found = 0;
    rows.forEach((row, index) => {
      const wanted =
        (!notable.checked || "notable" in row.dataset) && tests.every((test) => test(texts[index]));
      const hidden = !wanted || ++found > limit;
      if (row.hidden !== hidden) row.hidden = hidden;
    });
    const all = rows.length.toLocaleString("en");
    count.value = `${found.toLocaleString("en")} of ${all} ${table.dataset.noun}`;
    more.hidden = found <= limit;
    more.textContent = `Show more (${(found - limit).toLocaleString("en")} left)`;
  }

  for (const control of [filter, notable]) {
    control.addEventListener("input", () => {
      limit = page;
      update();
    });
  }
  more.addEventListener("click", () => {
    limit *= 4;
    update();
  });
  update();
}

function showLinked() {
  const target = document.getElementById(location.hash.slice(1));
  if (target instanceof HTMLDetailsElement) target.open = true;
  if (target?.hidden) target.hidden = false;
  target?.scrollIntoView();
}

function withUnit(value, unit) {
  const scales = { s: [1e-6, 1000, "us", "ms", "s"], bytes: [1, 1024, "B", "KiB", "MiB", "GiB"] };
  const [least, step, ...names] = Object.hasOwn(scales, unit) ? scales[unit] : [1, 1, unit];
  value /= least;
  for (; names.length > 1 && value >= step; names.shift()) value /= step;
  return `${Number(value.toPrecision(3))} ${names[0]}`;
}

// A trend's values are read back from its path, which spares the page a second copy of them.
function setUpPointer(table) {
  const runs = JSON.parse(table.dataset.runs);
  const pointer = document.getElementById("pointer");
  table.addEventListener("pointerleave", () => (pointer.hidden = true));
  table.addEventListener("pointermove", (event) => {
    const chart = event.target.closest("svg");
    pointer.hidden = !chart;
    if (!chart) return;
    const box = chart.getBoundingClientRect();
    const share = (event.clientX - box.left) / box.width;
    const run = Math.max(0, Math.min(Math.floor(share * runs.length), runs.length - 1));
    const points = chart.querySelector(".values")?.getAttribute("d").match(/\d+ -?\d+/g) ?? [];
    const height = Number(points.find((point) => point.startsWith(`${run} `))?.split(" ")[1]);
    const [low, high] = [Number(chart.dataset.low), Number(chart.dataset.high)];
    const value = high - (height / chart.viewBox.baseVal.height) * (high - low);
    const known = Math.abs(height) < 9999;
    pointer.textContent = runs[run] + (known ? `: ${withUnit(value, chart.dataset.unit)}` : "");
    pointer.hidden = false;
    pointer.style.left = `${Math.max(0, event.clientX - share * pointer.offsetWidth)}px`;
    pointer.style.top = `${box.top - pointer.offsetHeight - 2}px`;
  });
}

const cases = document.querySelector("#cases table");
if (cases) setUpFilter(cases);
if (cases?.dataset.runs) setUpPointer(cases);
addEventListener("hashchange", showLinked);
showLinked();
