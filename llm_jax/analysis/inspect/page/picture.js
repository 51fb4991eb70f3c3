// A picture, whose blocks are chosen by pointer, touch or keyboard. `page` has the mesh and the chosen place.
const SMALLEST_BLOCK = 12; // pixels; a side with thinner blocks gets a strip of buttons
const SMALLEST_OUTLINE = 6;
const STRIP_BLOCKS = 16;
const KEYS = new Map([
  // Each has a side, and the blocks that it moves along it.
  ["ArrowUp", [0, -1]],
  ["ArrowDown", [0, 1]],
  ["ArrowLeft", [1, -1]],
  ["ArrowRight", [1, 1]],
]);

const append = (parent, tag, properties) => parent.appendChild(Object.assign(document.createElement(tag), properties));

class Picture {
  constructor(element, page) {
    this.page = page;
    this.mesh = page.mesh;
    this.svg = element.querySelector("svg");
    this.sides = JSON.parse(element.dataset.sides);
    this.pixels = [this.svg.viewBox.baseVal.height, this.svg.viewBox.baseVal.width];
    const leaf = element.closest(".leaf");
    this.layout = leaf && JSON.parse(leaf.dataset.layout);
    const thinSides = [0, 1].filter((side) => this.pixels[side] / this.mesh.count(this.sides[side]) < SMALLEST_BLOCK);
    this.strips = thinSides.map((side) => new Strip(element, this, side));

    this.svg.addEventListener("click", (event) => this.click(event));
    this.svg.addEventListener("keydown", (event) => this.press(event));
    this.svg.addEventListener("pointermove", (event) => this.point(event));
    this.svg.addEventListener("pointerleave", () => this.leave());
  }

  show(place) {
    this.outline(".halo", place);
    this.outline(".chosen", place);
    for (const strip of this.strips) strip.show(place);
  }

  outline(selector, place) {
    const [[y, height], [x, width]] = this.sides.map((names, side) => {
      const thickness = this.pixels[side] / this.mesh.count(names);
      const drawn = Math.max(thickness, SMALLEST_OUTLINE);
      return [(this.mesh.block(names, place) + 0.5) * thickness - drawn / 2, drawn];
    });
    const rectangle = this.svg.querySelector(selector);
    for (const [name, value] of Object.entries({ x, y, width, height })) rectangle.setAttribute(name, value);
  }

  // Along the axes that do not cut this picture, it is the chosen device's.
  placeUnder({ clientX, clientY }) {
    const box = this.svg.getBoundingClientRect();
    const fractions = [(clientY - box.top) / box.height, (clientX - box.left) / box.width];
    let place = this.page.place;
    this.sides.forEach((names, side) => {
      place = this.mesh.moved(place, names, Math.floor(fractions[side] * this.mesh.count(names)));
    });
    return place;
  }

  move(side, blocks) {
    const names = this.sides[side];
    this.page.choose(this.mesh.moved(this.page.place, names, this.mesh.block(names, this.page.place) + blocks));
  }

  click(event) {
    this.page.choose(this.placeUnder(event));
    this.svg.focus({ preventScroll: true });
  }

  press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (KEYS.has(event.key)) {
      const [side, blocks] = KEYS.get(event.key);
      this.move(side, event.shiftKey ? blocks * STRIP_BLOCKS : blocks);
    } else if (event.key === "Home" || event.key === "End") {
      for (const side of [0, 1]) this.move(side, event.key === "Home" ? -Infinity : Infinity);
    } else if (event.key !== "Escape") {
      return;
    }
    this.leave();
    event.preventDefault();
    event.stopPropagation();
  }

  point(event) {
    if (event.pointerType === "touch") return;
    const place = this.placeUnder(event);
    this.outline(".pointed", place);
    this.page.showTip(event, this.layout, place);
  }

  leave() {
    this.svg.querySelector(".pointed").removeAttribute("width");
    this.page.hideTip();
  }
}

// The blocks around the chosen one, large enough for a finger. The keyboard has the picture's arrow keys instead.
class Strip {
  constructor(parent, picture, side) {
    this.mesh = picture.mesh;
    this.names = picture.sides[side];
    const strip = append(parent, "div", { className: "strip" });
    const button = (textContent, blocksAway) => {
      const onclick = () => {
        picture.move(side, blocksAway());
        picture.svg.focus({ preventScroll: true });
      };
      return append(strip, "button", { type: "button", tabIndex: -1, textContent, onclick });
    };
    this.earlier = Object.assign(button("‹", () => -STRIP_BLOCKS), { ariaLabel: "Earlier blocks" });
    this.title = append(strip, "span", {});
    this.later = Object.assign(button("›", () => STRIP_BLOCKS), { ariaLabel: "Later blocks" });
    this.buttons = [...Array(STRIP_BLOCKS).keys()].map((index) => button("", () => this.first + index - this.chosen));
    this.arrow = side === 0 ? "↓" : "→";
  }

  show(place) {
    const count = this.mesh.count(this.names);
    this.chosen = this.mesh.block(this.names, place);
    this.first = this.chosen - (this.chosen % STRIP_BLOCKS);
    this.title.textContent = `${this.names.join("+\u200b")} ${this.arrow} ${count} blocks`; // It may break there.
    this.earlier.disabled = this.first === 0;
    this.later.disabled = this.first + STRIP_BLOCKS >= count;
    this.buttons.forEach((button, index) => {
      const block = this.first + index;
      button.textContent = block;
      button.disabled = block >= count;
      button.ariaPressed = String(block === this.chosen);
    });
  }
}
