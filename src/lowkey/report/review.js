"use strict";
// Names reach the page only through textContent, so they stay text.
const byId = (id) => document.getElementById(id);
const { id, classes, suspects, header, earlier } = JSON.parse(byId("review").textContent);
const DROPPED = -1;
const CARDS_AT_ONCE = 1000;
const KEYS = { k: "keep", r: "relabel", o: "other", d: "drop" };

const decisions = new Map(); // from a suspect's rank to its class, or DROPPED
const undoable = [];
const cards = [];
let current = 0;

// Each decision has a key of its own, so that two tabs do not overwrite each other's.
const storageKey = (rank) => `lowkey-review ${id} ${rank}`;

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    byId("forgetful").hidden = false;
    window.onbeforeunload = () => decisions.size > 0 || null;
  }
}

function recall(rank, stored) {
  if (stored === null) decisions.delete(rank);
  else decisions.set(rank, Number(stored));
  if (cards[rank]) showDecision(rank);
}

function recallAll() {
  withStorage((storage) => suspects.forEach((_, rank) => recall(rank, storage.getItem(storageKey(rank)))));
  showProgress();
}

function record(rank, label) {
  withStorage((storage) =>
    label === null ? storage.removeItem(storageKey(rank)) : storage.setItem(storageKey(rank), label));
  recall(rank, label);
  showProgress();
}

function actionOf(rank) {
  const label = decisions.get(rank), suspect = suspects[rank];
  if (label === undefined) return null;
  if (label === DROPPED) return "drop";
  return label === suspect.label ? "keep" : label === suspect.suggested ? "relabel" : "other";
}

function showDecision(rank) {
  const card = cards[rank], action = actionOf(rank);
  card.classList.toggle("decided", action !== null);
  for (const button of card.querySelectorAll("button")) {
    button.setAttribute("aria-pressed", button.dataset.action === action);
  }
  card.querySelector("[data-action=other] span").textContent =
    action === "other" ? classes[decisions.get(rank)].name : "Other class…";
}

function showProgress() {
  const [done, all] = [decisions.size, suspects.length];
  byId("count").textContent = `${done.toLocaleString("en")} of ${all.toLocaleString("en")} decided`;
  Object.assign(byId("progress"), { max: all || 1, value: done });
  byId("save").disabled = !done && !earlier;
}

const source = (jpeg) => `data:image/jpeg;base64,${jpeg}`;

function showClass(place, label) {
  const { name, examples } = classes[label];
  place.querySelector("b").textContent = name;
  for (const jpeg of examples) {
    const image = Object.assign(new Image(), { loading: "lazy", alt: `An example of ${name}` });
    image.src = source(jpeg);
    place.querySelector(".examples").append(image);
  }
}

function addCards() {
  for (const suspect of suspects.slice(cards.length, cards.length + CARDS_AT_ONCE)) {
    const card = byId("card").content.firstElementChild.cloneNode(true), rank = cards.length;
    card.querySelector(".picture").src = source(suspect.jpeg);
    card.querySelector(".reason").textContent = `${rank + 1}. ${suspect.reason}`;
    card.querySelector(".name").textContent = suspect.name;
    showClass(card.querySelector(".label"), suspect.label);
    if (suspect.suggested === null) {
      card.querySelector(".suggested").firstChild.textContent = "No class is suggested.";
      card.querySelector("[data-action=relabel]").disabled = true;
    } else {
      card.querySelector(".suggested").firstChild.textContent = suspect.source;
      showClass(card.querySelector(".suggested"), suspect.suggested);
    }
    card.addEventListener("click", (event) => {
      moveTo(rank, false);
      const button = event.target.closest("button");
      if (button) act(button.dataset.action, false);
    });
    cards.push(card);
    showDecision(rank);
    byId("list").append(card);
  }
}

function moveTo(rank, scroll = true) {
  if (rank < 0 || rank >= suspects.length) return;
  while (rank >= cards.length) addCards();
  cards[current].classList.remove("current");
  current = rank;
  cards[rank].classList.add("current");
  if (scroll) {
    cards[rank].focus({ preventScroll: true });
    cards[rank].scrollIntoView({ block: "center" });
  }
}

// A key moves on to the next image. A click leaves the page still under the pointer.
function decide(label, byKey) {
  undoable.push([current, decisions.get(current) ?? null]);
  record(current, label);
  if (byKey) moveTo(current + 1);
}

function act(action, byKey) {
  if (!suspects.length) return;
  const { label, suggested } = suspects[current];
  if (action === "other") return choose(byKey);
  const chosen = { keep: label, relabel: suggested, drop: DROPPED }[action];
  if (chosen !== null) decide(!byKey && action === actionOf(current) ? null : chosen, byKey);
}

function choose(byKey) {
  const chooser = byId("chooser"), decided = decisions.get(current) ?? DROPPED;
  byId("classes").selectedIndex = decided === DROPPED ? suspects[current].label : decided;
  chooser.firstElementChild.onsubmit = (event) => {
    event.preventDefault();
    chooser.close();
    if (event.submitter.value) decide(byId("classes").selectedIndex, byKey);
  };
  chooser.showModal();
}

function undo() {
  if (!undoable.length) return;
  const [rank, label] = undoable.pop();
  record(rank, label);
  moveTo(rank);
}

// The cells come quoted and made safe for a spreadsheet.
function save() {
  const rows = [...decisions].sort(([a], [b]) => a - b).map(([rank, label]) => {
    const action = actionOf(rank).replace("other", "relabel");
    return `${suspects[rank].cells},"${action}",${label === DROPPED ? '""' : classes[label].cell}\n`;
  });
  const file = new Blob(["\ufeff", header, earlier, ...rows], { type: "text/csv" });
  const link = document.createElement("a");
  Object.assign(link, { href: URL.createObjectURL(file), download: "corrections.csv" }).click();
}

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (byId("chooser").open) {
    if (key !== "enter" || event.target !== byId("classes")) return;
    byId("chooser").querySelector(".main").click();
  } else if (key === "arrowdown" || key === "arrowup") moveTo(current + (key === "arrowup" ? -1 : 1));
  else if (event.repeat) return; // a key held down would decide on images unseen
  else if (key in KEYS) act(KEYS[key], true);
  else if (key === "u") undo();
  else if (key === "s") byId("save").click();
  else return;
  event.preventDefault();
});
byId("save").addEventListener("click", save);
window.addEventListener("storage", recallAll);
byId("classes").append(...classes.map(({ name }) => new Option(name)));

history.scrollRestoration = "manual";
recallAll();
moveTo(Math.max(0, suspects.findIndex((_, rank) => !decisions.has(rank))), decisions.size > 0);
new IntersectionObserver(([end]) => end.isIntersecting && addCards(), { rootMargin: "2000px" })
  .observe(byId("end"));
