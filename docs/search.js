// The search takes a leading dash for "without", so an option such as --keep would find nothing.
document.querySelector(".md-search__input").addEventListener("input", ({ target }) => {
  target.value = target.value.replace(/(^|\s)--(?=\w)/g, "$1");
});
