// Read a chart's points with the pointer or the arrow keys. Everything else on the page works without a script.
for (const plot of document.querySelectorAll(".plot")) {
  const lines = [...plot.querySelectorAll(".raw")];
  const cursor = plot.querySelector(".cursor");
  const clamp = (value, count) => Math.max(0, Math.min(count - 1, value));
  let line = 0;
  let point = 0;

  const show = (toLine, toPoint) => {
    line = toLine;
    point = clamp(toPoint, lines[line].points.length);
    const { x, y } = lines[line].points[point];
    const { label, readings } = lines[line].dataset;
    Object.assign(cursor.style, { left: `${x}%`, top: `${y}%` });
    cursor.hidden = false;
    plot.nextElementSibling.textContent = `${readings.split(";")[point]} (${label})`;
  };

  const showNearest = (among, distance) => {
    const found = among.flatMap((n) => [...lines[n].points].map((each, index) => [distance(each), n, index]));
    show(...found.reduce((best, each) => (each[0] < best[0] ? each : best)).slice(1));
  };

  const pointAt = (event) => {
    const box = plot.getBoundingClientRect();
    showNearest([...lines.keys()], ({ x, y }) =>
      Math.hypot(box.left + (x * box.width) / 100 - event.clientX, box.top + (y * box.height) / 100 - event.clientY));
  };

  const switchLine = (by) => {
    const { x } = lines[line].points[point];
    showNearest([clamp(line + by, lines.length)], (each) => Math.abs(each.x - x));
  };

  plot.addEventListener("pointermove", pointAt);
  plot.addEventListener("pointerdown", pointAt);
  plot.addEventListener("focus", () => cursor.hidden && show(0, Infinity));
  plot.addEventListener("keydown", (event) => {
    const stride = event.shiftKey ? 10 : 1;
    const action = {
      ArrowLeft: () => show(line, point - stride),
      ArrowRight: () => show(line, point + stride),
      ArrowUp: () => switchLine(-1),
      ArrowDown: () => switchLine(1),
      Home: () => show(line, 0),
      End: () => show(line, Infinity),
    }[event.key];
    if (action && !event.altKey && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      action();
    }
  });
}
