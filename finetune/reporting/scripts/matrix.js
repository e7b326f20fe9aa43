// The dialog that shows the images of a confusion matrix cell.
const HEATMAP_CLICK_RADIUS = 8; // pixels; a heatmap's cells may be too small to hit

function createCellFigure(name) {
  const figure = createElement("figure");
  figure.append(createElement("img", { src: data.thumbnails[name], alt: "" }), createElement("figcaption", { textContent: getRelativePath(name) }));
  return figure;
}

function showCell([row, column, count, names]) {
  const total = `${count.toLocaleString("en")} image${count === 1 ? "" : "s"}`;
  $("cell-title").textContent = `Labelled ${data.names[row]}, predicted ${data.names[column]}`;
  $("cell-count").textContent = names.length < count ? `${names.length} of ${total} shown; predictions.csv lists them all.` : total;
  $("cell-images").replaceChildren(...names.map(createCellFigure));
  $("cell").showModal();
}

for (const button of document.querySelectorAll("[data-cell]")) {
  button.onclick = () => showCell(data.cells.find(([row, column]) => `${row},${column}` === button.dataset.cell));
}
$("heatmap")?.addEventListener("click", ({ target, offsetX, offsetY }) => {
  const cellSize = target.clientWidth / data.names.length;
  const getDistance = ([row, column]) =>
    Math.max(Math.abs((column + 0.5) * cellSize - offsetX), Math.abs((row + 0.5) * cellSize - offsetY));
  const nearest = data.cells.reduce((a, b) => (getDistance(b) < getDistance(a) ? b : a));
  if (getDistance(nearest) <= Math.max(cellSize / 2, HEATMAP_CLICK_RADIUS)) showCell(nearest);
});
