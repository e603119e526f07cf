// What one tab remembers by itself: its fields and its open entries. The server draws without them.
window.aotpress = (() => {
    const all = selector => [...document.querySelectorAll(selector)];
    const press = name => document.getElementById(`do-${name}`)?.click();

    // A browser that blocks third-party cookies also refuses storage in the Hub's frame.
    function recall(key, otherwise) {
        try {
            return JSON.parse(sessionStorage.getItem(`aotpress-${key}`)) ?? otherwise;
        } catch {
            return otherwise;
        }
    }

    function remember(key, value) {
        try {
            sessionStorage.setItem(`aotpress-${key}`, JSON.stringify(value));
        } catch {}
    }

    // A checkbox is kept under its field and its value, and any other input under its field.
    const fields = new Map(recall("fields", []));
    const opened = new Set(recall("opened", []));
    const texts = new Map();
    const NO_ANSWER = "The server did not answer. Try again.";
    const DRAFT = ["model", "prompt", "toml", "name"];
    const keyOf = input => input.dataset.field + (input.type === "checkbox" ? ` ${input.value}` : "");
    const typed = field => fields.get(field) ?? "";
    const ticked = field => all(`[data-field=${field}]:checked`).map(box => box.value);
    const draft = () => Object.fromEntries(DRAFT.map(field => [field, typed(field)]));
    const isSaving = () => ["add", "replace"].includes(data.action);
    let isLeaving = false;
    let page = 1;
    let data = {};
    let sent = "";
    let answered = "";
    let savedDraft = "";

    function set(...entries) {
        for (const entry of entries) fields.set(...entry);
        if (!isLeaving) remember("fields", [...fields]);
        restore();
    }

    const choice = () => ({
        ...Object.fromEntries(["names", "switches", "torches", "flavors"].map(field => [field, ticked(field)])),
        ...Object.fromEntries(["where", "namespace", "query"].map(field => [field, typed(field)])),
        page,
    });

    async function text(url) {
        const reply = await fetch(url);
        if (!reply.ok) throw new Error(await reply.text());
        return reply.text();
    }

    function fill(shown) {
        const source = shown.dataset.source;
        if (!texts.has(source)) {
            texts.set(source, "");
            text(source).catch(String).then(content => texts.set(source, content)).then(restore);
        }
        if (shown.textContent !== texts.get(source)) shown.textContent = texts.get(source);
    }

    // Whoever uses the tab after a sign-out must not find what the maintainer had in it.
    let isUserChecked = false;

    function checkUser() {
        const header = document.querySelector("#header .title");
        if (!header || isLeaving) return;
        const [before, now] = [recall("user", ""), header.dataset.user ?? recall("user", "")];
        if (before !== now) remember("user", now);
        isLeaving = Boolean(before) && before !== now;
        isUserChecked = !isLeaving;
        if (!isLeaving) return;
        for (const key of ["fields", "opened"]) remember(key, null);
        location.reload();
    }

    function restoreField(input) {
        const kept = fields.get(keyOf(input));
        if (input.type === "checkbox") input.checked = kept ?? input.defaultChecked;
        else if (input.type === "radio") input.checked = kept ? kept === input.value : input.defaultChecked;
        else if (input.value !== (kept ?? "")) input.value = kept ?? "";
    }

    function numberLines() {
        const gutter = document.getElementById("gutter");
        const count = typed("toml").split("\n").length;
        const wrong = Number(document.querySelector("#verdict .flash:not([hidden])")?.dataset.line);
        const line = number => `<div${number === wrong ? ' class="wrong"' : ""}>${number}</div>`;
        const html = Array.from({ length: count }, (_, index) => line(index + 1)).join("");
        if (!gutter || gutter.innerHTML === html) return;
        gutter.innerHTML = html;
        const mark = gutter.querySelector(".wrong");
        if (mark) document.getElementById("toml").scrollTop = mark.offsetTop - gutter.clientHeight / 2;
    }

    // Gradio draws a part by changing the elements that are there, so each may now stand for something else.
    function restore() {
        checkUser();
        if (!isUserChecked) return;
        const verdict = document.querySelector("#verdict .flash");
        if (verdict && answered !== (answered = verdict.dataset.nonce)) {
            document.getElementById("checking").hidden = true;
            // What was typed while the server checked is not saved, so it stays.
            const isSaved = verdict.matches(".good") && JSON.stringify(draft()) === savedDraft;
            if (isSaved) return set(...DRAFT.map(field => [field, ""]));
        }
        // Gradio has no event for a request that got no answer. It only shows its toast.
        const checking = document.querySelector("#checking:not([hidden])");
        if (checking && document.querySelector(".toast-body.error") && checking.textContent !== NO_ANSWER) {
            checking.textContent = NO_ANSWER;
        }
        all("[data-field]").forEach(restoreField);
        numberLines();
        const words = typed("filter").toLowerCase().split(/\s+/).filter(Boolean);
        for (const family of all("#models .family")) {
            family.toggleAttribute("hidden", !words.every(word => family.dataset.words.includes(word)));
        }
        for (const entry of all("details[data-key]")) {
            const isSearched = words.length > 0 && entry.matches("#models *");
            entry.toggleAttribute("open", isSearched || opened.has(entry.dataset.key));
        }
        all("details[open] pre[data-source]").forEach(fill);
        if (sent !== (sent = JSON.stringify(choice()))) press("redraw");
    }

    function dismissNotices(selector = ".flash") {
        for (const notice of all(selector)) notice.hidden = true;
    }

    function placeNotice(button) {
        const { left, top, bottom } = button.getBoundingClientRect();
        const { style } = document.documentElement;
        const isLow = bottom > innerHeight - 160;
        style.setProperty("--notice-left", `${left}px`);
        style.setProperty("--notice-top", isLow ? "auto" : `${bottom + 8}px`);
        style.setProperty("--notice-bottom", isLow ? `${innerHeight - top + 8}px` : "auto");
    }

    async function edit({ source, name }) {
        const toml = await text(source).catch(error => alert(error.message));
        const isFree = ["", toml].includes(typed("toml")) && !typed("model");
        if (toml === undefined || !(isFree || confirm(`Replace what you have typed with ${name}?`))) return;
        set(["model", ""], ["prompt", ""], ["toml", toml], ["name", name]);
        document.getElementById("toml").scrollIntoView({ block: "center" });
    }

    new MutationObserver(restore).observe(document.documentElement, {
        subtree: true,
        childList: true,
        attributeFilter: [
            ...["checked", "value", "hidden", "open"],
            ...["key", "source", "words", "user", "nonce"].map(name => `data-${name}`),
        ],
    });

    document.addEventListener("click", event => {
        const { target } = event;
        const key = target.closest("summary")?.parentNode.dataset.key;
        if (key) {
            opened.delete(key) || opened.add(key);
            remember("opened", [...opened]);
            event.preventDefault();
            restore();
        }
        if (!event.isTrusted) return;
        if (!target.closest("#notice")) dismissNotices("#notice .flash");
        const button = target.closest("button");
        if (button?.dataset.untick) {
            set([`names ${button.dataset.untick}`, false]);
        } else if (button?.dataset.page) {
            page = Number(button.dataset.page);
            document.querySelector("[data-field=query]").scrollIntoView({ block: "center" });
            restore();
        } else if (button?.dataset.action) {
            data = { ...button.dataset };
            placeNotice(button);
            dismissNotices();
            button.closest(".confirm")?.removeAttribute("open");
            const checking = document.getElementById("checking");
            if (isSaving()) Object.assign(checking, { hidden: false, textContent: "Checking ..." });
            data.action === "edit" ? edit(data) : press(data.action);
        }
    }, true);

    document.addEventListener("keydown", ({ key }) => key === "Escape" && dismissNotices());

    document.addEventListener("input", ({ target }) => {
        if (!target.dataset.field) return;
        dismissNotices(".flash:not(#verdict .bad)");  // a mistake stays in view while it is mended
        if (target.dataset.field === "query") page = 1;
        set([keyOf(target), target.type === "checkbox" ? target.checked : target.value]);
    });

    document.addEventListener("scroll", ({ target }) => {
        if (target.id === "toml") document.getElementById("gutter").scrollTop = target.scrollTop;
    }, true);

    // A picture that the Hub could not deliver is asked for again.
    document.addEventListener("error", ({ target }) => {
        if (target.matches?.(".html-container :is(img, video)")) {
            setTimeout(() => target.isConnected && target.setAttribute("src", target.getAttribute("src")), 5000);
        }
    }, true);

    // Not a `gr.Timer`, which stops while its tab is hidden. A button that is disabled ignores the click.
    setInterval(() => press("renew"), 5000);

    // Only the tabs that show such a page of the catalogue ask for it again.
    setInterval(() => document.querySelector(".being-read") && press("redraw"), 1000);

    function click() {
        if (isSaving()) savedDraft = JSON.stringify(draft());
        return { ...choice(), data, draft: isSaving() ? draft() : {} };
    }

    return {
        choice,
        click,
        noAnswer: () => `<p class="notice flash bad" role="alert" data-nonce="${Date.now()}">${NO_ANSWER}</p>`,
    };
})();
