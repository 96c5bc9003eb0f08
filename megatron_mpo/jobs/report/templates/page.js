// Read one step in every chart, and enlarge pictures. Everything else on the page works without a script.
const field = document.querySelector("#step");
const parsed = new WeakMap();

function curveOf(item) {
  if (!parsed.has(item)) {
    const { first, steps, values, means } = JSON.parse(item.dataset.readings);
    const each = values.split(";");
    parsed.set(item, { steps: steps ?? each.map((_, index) => first + index), values: each, means });
  }
  return parsed.get(item);
}

const itemsOf = (plot) => [...plot.nextElementSibling.children];
const stepsOf = (plot) => itemsOf(plot).filter((item) => item.checkVisibility()).map((item) => curveOf(item).steps);
const closest = (lists, to) => lists.flat().reduce((a, b) => (Math.abs(b - to) < Math.abs(a - to) ? b : a), Infinity);

function reading({ steps, values, means }, step) {
  const index = steps.findLastIndex((each) => each <= step);
  if (index < 0) return `none by step ${step.toLocaleString("en")}`;
  const mean = means.find(([last]) => last >= step);
  return `${values[index]} at step ${steps[index].toLocaleString("en")}${mean ? `, local mean ${mean[1]}` : ""}`;
}

function show(step) {
  if (!Number.isFinite(step)) return;
  field.value = step;
  for (const plot of document.querySelectorAll(".plot")) {
    const cursor = plot.querySelector(".cursor");
    cursor.hidden = step > plot.dataset.steps;
    cursor.style.left = `${(100 * step) / plot.dataset.steps}%`;
    for (const item of itemsOf(plot)) item.querySelector("output").textContent = reading(curveOf(item), step);
  }
}

field?.addEventListener("input", () => show(field.valueAsNumber));
for (const plot of document.querySelectorAll(".plot")) {
  const pointAt = (event) => {
    const box = plot.getBoundingClientRect();
    show(closest(stepsOf(plot), ((event.clientX - box.left) / box.width) * plot.dataset.steps));
  };
  plot.addEventListener("pointermove", pointAt);
  plot.addEventListener("pointerdown", pointAt);
  plot.addEventListener("keydown", (event) => {
    const steps = [...new Set(stepsOf(plot).flat())].sort((a, b) => a - b);
    const now = steps.findLastIndex((each) => field.value === "" || each <= field.valueAsNumber);
    const stride = event.shiftKey ? 10 : 1;
    const next = { ArrowLeft: now - stride, ArrowRight: now + stride, Home: 0, End: steps.length }[event.key];
    if (next === undefined || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    show(steps[Math.max(0, Math.min(steps.length - 1, next))]);
    plot.parentElement.scrollIntoView({ block: "nearest" });
  });
}

const dialog = document.querySelector("dialog");
dialog.addEventListener("click", () => dialog.close());
for (const button of document.querySelectorAll(".pictures button")) {
  button.addEventListener("click", () => {
    dialog.replaceChildren(button.firstChild.cloneNode());
    dialog.showModal();
  });
}
