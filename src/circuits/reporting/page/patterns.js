"use strict";
// One head's attention, unpacked from a view's bytes.
function drawPattern(element, view, index) {
  view.bytes ??= atob(view.cells);
  let at = (index * view.size * (view.size + 1)) / 2;
  const positions = [...Array(view.size).keys()], head = data.heads[index], [trace] = view.figure.data;
  const z = positions.map((query) => positions.map((key) => (key <= query ? view.bytes.charCodeAt(at++) / 255 : null)));
  const colorscale = [trace.colorscale[0], [1, data.colours[head.label]]];
  return draw(element, { data: [{ ...trace, z, colorscale }], layout: view.figure.layout }, {
    height: Math.min(element.clientWidth, 760) - 30,
    title: { text: `Attention of ${head.head}`, font: { size: 14 } },
    dragmode: matchMedia("(pointer: fine)").matches && "zoom",
    uirevision: "kept",
  });
}
