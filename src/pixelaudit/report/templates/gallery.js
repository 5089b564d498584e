const PAGE = 12;
const gallery = document.getElementById("gallery");
const controls = document.getElementById("controls");
const more = document.getElementById("more");
const cards = [...gallery.children];
const field = (name) => controls.elements[name];
const byText = (key) => (a, b) => a.dataset[key].localeCompare(b.dataset[key], undefined, { numeric: true });
const orders = {
  mixed: () => 0,
  surest: (a, b) => b.dataset.confidence - a.dataset.confidence,
  closest: (a, b) => a.dataset.confidence - b.dataset.confidence,
  label: byText("name"),
  attack: byText("attack"),
};
let room = PAGE;

function matches({ dataset }) {
  const isChosen = (key) => ["", dataset[key]].includes(field(key).value);
  return ["label", "taken", "attack"].every(isChosen) && 100 * dataset.confidence >= field("least").value;
}

function show() {
  const found = cards.filter(matches).sort(orders[field("order").value]);
  gallery.replaceChildren(...found.slice(0, room));
  more.hidden = found.length <= room;
  field("floor").value = `${field("least").value}%`;
  field("count").value = `Showing ${gallery.children.length} of ${found.length}.`;
}

for (const card of cards) {
  const link = card.querySelector("a[download]");
  link.href ||= card.querySelector(".fooled").src;
  link.hidden = false;
}
controls.addEventListener("input", () => {
  room = PAGE;
  show();
});
controls.addEventListener("submit", (event) => event.preventDefault());
more.addEventListener("click", () => {
  const next = room;
  room += 4 * PAGE;
  show();
  gallery.children[next].querySelector("a[download]").focus();
});
controls.hidden = false;
show();
