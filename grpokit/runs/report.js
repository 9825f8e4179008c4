for (const section of document.querySelectorAll("section:has(.filter)")) {
  const [search, kind, count] = section.querySelectorAll(".filter > *");
  const items = [...section.querySelectorAll("details")];
  const apply = () => {
    const wanted = search.value.toLowerCase();
    for (const item of items) {
      const isKind = !kind.value || item.classList.contains(kind.value);
      item.hidden = !isKind || !item.textContent.toLowerCase().includes(wanted);
    }
    count.textContent = `${items.filter((item) => !item.hidden).length} of ${items.length}`;
  };
  section.addEventListener("input", apply);
  apply();
}
