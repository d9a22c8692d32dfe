// Names reach the page only as text nodes and properties, never as markup.
const find = (selector) => document.querySelector(selector);
const data = JSON.parse(find("#data").textContent);
const compareNames = new Intl.Collator("en", { numeric: true }).compare;

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const formatNumber = (value, digits) => (value === null ? "–" : value.toFixed(digits));
const createNumberCell = (text) => createElement("td", { className: "number" }, text);

// A table whose rows are a name and numbers. The first click on a header sorts the worst first.
class SortedTable {
  constructor(table, titles, onSort, column = 0) {
    Object.assign(this, { column, ascending: true, body: createElement("tbody", {}) });
    this.titles = titles.map((title, index) => {
      const onclick = () => {
        this.ascending = index === this.column ? !this.ascending : !data.lowerIsBetter.includes(title);
        this.column = index;
        onSort();
      };
      return createElement("th", { className: index ? "number" : "" }, createElement("button", { onclick }, title));
    });
    table.append(createElement("thead", {}, createElement("tr", {}, ...this.titles)), this.body);
  }

  // Sorts indices into `rows`. Undefined scores go last.
  sortIndices(indices, rows) {
    const { column, ascending } = this;
    if (column === null) return indices;
    const compare = column ? (a, b) => a - b : compareNames;
    return indices.sort((i, j) => {
      const [a, b] = [rows[i][column], rows[j][column]];
      return (a === null) - (b === null) || compare(a, b) * (ascending ? 1 : -1);
    });
  }

  show(rows) {
    this.body.replaceChildren(...rows.map((cells) => createElement("tr", {}, ...cells)));
    this.titles.forEach((title, index) => {
      title.setAttribute("aria-sort", index !== this.column ? "none" : this.ascending ? "ascending" : "descending");
    });
  }
}
