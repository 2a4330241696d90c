"use strict";
// The figure of a mechanism. Choosing a group or a node shows its evidence, and fades all that is not linked to its group.
// A choice is a group, such as "G3", or a node after its group, such as "G3 L9H9". The traces are made in mechanism_diagram.py.
const mechanism = document.getElementById("mechanism");
const partMenu = document.getElementById("chosen-part");
const evidence = document.getElementById("evidence");

whenChosen(partMenu, (choice) => {
  for (const panel of evidence.querySelectorAll("[data-evidence-of]")) panel.hidden = panel.dataset.evidenceOf !== choice;
  evidence.classList.toggle("of-one-node", choice !== "");
  evidence.querySelector(".scroll").scrollTop = 0;

  const [group] = choice.split(" ");
  const isDrawn = tracesWith(mechanism, "group").some(({ meta }) => meta.group === group);
  const links = tracesWith(mechanism, "link").filter(({ meta }) => !isDrawn || meta.link.includes(group));
  const joined = new Set([group, ...links.flatMap(({ meta }) => meta.link)]);
  for (const trace of tracesWith(mechanism, "link")) elementOf(mechanism, trace).classList.toggle("faded", !links.includes(trace));
  for (const trace of tracesWith(mechanism, "owner")) {
    const { owner, box } = trace.meta;
    elementOf(mechanism, trace).classList.toggle("faded", isDrawn && owner !== "embed" && !joined.has(owner));
    elementOf(mechanism, trace).classList.toggle("chosen", owner === group && box !== undefined);
  }
});

mechanism.addEventListener("pointermove", (event) => {
  mechanism.style.cursor = boxAt(event, "group") ? "pointer" : "";
});

// Names are too small for a finger to aim at, so a first tap chooses the group, and only a second one a head in it.
mechanism.addEventListener("pointerup", (event) => {
  if (event.button !== 0) return;
  const { group = "", nodes = {} } = boxAt(event, "group")?.meta ?? {};
  const [node] = nearest(event, Object.entries(nodes), (point, [, box]) => distanceToBox(point, box), 0) ?? [];
  const mayBeNode = event.pointerType !== "touch" || partMenu.value.split(" ")[0] === group;
  choose(partMenu, node && mayBeNode ? `${group} ${node}` : group);
});

// The button is hidden with its panel, so the keyboard's focus moves to the menu.
evidence.addEventListener("click", ({ target }) => {
  if (!target.dataset.choice) return;
  choose(partMenu, target.dataset.choice);
  partMenu.focus({ preventScroll: true });
});

document.addEventListener("keydown", ({ key }) => key === "Escape" && choose(partMenu, ""));
