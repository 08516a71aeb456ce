"use strict";

// Display the scroll hint of a table that overflows its container.
const resizeObserver = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    target.parentElement.classList.toggle("overflows", target.scrollWidth > target.clientWidth + 1);
  }
});
document.querySelectorAll(".scroll-container").forEach((table) => resizeObserver.observe(table));

for (const select of document.querySelectorAll(".picker select")) {
  select.addEventListener("change", () => {
    const views = select.closest(".picker").querySelectorAll(".view");
    views.forEach((view, index) => (view.hidden = index !== select.selectedIndex));
  });
}

// Expand the collapsed <details> elements for printing, and restore them afterwards.
addEventListener("beforeprint", () => {
  const collapsed = document.querySelectorAll("details:not([open])");
  collapsed.forEach((details) => (details.open = true));
  addEventListener("afterprint", () => collapsed.forEach((details) => (details.open = false)), { once: true });
});
