// Project the 3-D plots and draw them as SVG. A WebGL canvas would be blank in print.
for (const figure of document.querySelectorAll(".embedding-plot")) {
  const svg = figure.querySelector("svg");
  const { clouds, colors } = JSON.parse(figure.querySelector("script").textContent);
  const view = { yaw: 0.6, pitch: 0.35, planeIndex: clouds.findIndex((cloud) => cloud.plane.length) };

  const addPath = (attributes) => {
    const path = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
    Object.entries({ fill: "none", ...attributes }).forEach(([name, value]) => path.setAttribute(name, value));
    return path;
  };
  const box = addPath({ stroke: "#c9d1dc", "stroke-width": 0.5 });
  const plane = addPath({ class: "plane", fill: "#6b7686", "fill-opacity": 0.2, stroke: "#6b7686", "stroke-width": 0.5 });
  // A point is a zero-length segment with round caps, so one path draws all points of a class.
  const cloudPaths = clouds.map((cloud, index) =>
    addPath({
      class: "cloud",
      stroke: colors[index] ?? "silver",
      "stroke-width": cloud.points.length > 500 ? 2 : 3,
      "stroke-linecap": "round",
      "stroke-opacity": 0.8,
    }),
  );

  const project = ([x, y, z]) => {
    const screenX = x * Math.cos(view.yaw) + y * Math.sin(view.yaw);
    const depth = y * Math.cos(view.yaw) - x * Math.sin(view.yaw);
    const screenY = z * Math.cos(view.pitch) + depth * Math.sin(view.pitch);
    const scale = 660 / (7 + depth * Math.cos(view.pitch) - z * Math.sin(view.pitch));
    return `${(screenX * scale).toFixed(1)} ${(-screenY * scale).toFixed(1)}`;
  };
  const corners = [0, 1, 2, 3, 4, 5, 6, 7].map((bits) => [1, 2, 4].map((bit) => (bits & bit ? 1 : -1)));
  const edges = corners.flatMap((corner, bits) =>
    [1, 2, 4].filter((bit) => !(bits & bit)).map((bit) => [corner, corners[bits | bit]]),
  );
  const draw = () => {
    box.setAttribute("d", edges.map(([from, to]) => `M${project(from)}L${project(to)}`).join(""));
    if (view.planeIndex >= 0) plane.setAttribute("d", `M${clouds[view.planeIndex].plane.map(project).join("L")}Z`);
    cloudPaths.forEach((path, index) => path.setAttribute("d", clouds[index].points.map((point) => `M${project(point)}h0`).join("")));
  };
  draw();

  let lastPointerEvent = null;
  svg.addEventListener("pointerdown", (event) => svg.setPointerCapture((lastPointerEvent = event).pointerId));
  svg.addEventListener("lostpointercapture", () => (lastPointerEvent = null));
  svg.addEventListener("pointermove", (event) => {
    if (!lastPointerEvent) return;
    view.yaw -= (event.clientX - lastPointerEvent.clientX) / 150;
    view.pitch = Math.max(-1.5, Math.min(1.5, view.pitch + (event.clientY - lastPointerEvent.clientY) / 150));
    lastPointerEvent = event;
    draw();
  });
  figure.addEventListener("change", (event) => {
    view.planeIndex = Number(event.target.value);
    figure.parentElement.querySelector(".plane-name").textContent = clouds[view.planeIndex].class;
    draw();
  });
}
