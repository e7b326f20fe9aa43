// What the page's scripts share. Users' text reaches the page only through textContent.
"use strict";
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);

const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
const createButton = (textContent, onclick) => createElement("button", { type: "button", textContent, onclick });
const getRelativePath = (path) => path.slice($("review").dataset.root.length);

for (const copy of document.querySelectorAll(".copy")) {
  copy.onclick = async () => {
    getSelection().selectAllChildren(copy.previousSibling);
    await navigator.clipboard.writeText(copy.previousSibling.textContent);
    copy.textContent = "Copied";
  };
}
