// What one tab remembers by itself: its ticks, its open entries and its draft. The server draws without them.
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

    const ticks = new Map(recall("ticks", []));
    const opened = new Set(recall("opened", []));
    const draft = recall("draft", ["", "", "", ""]);
    const texts = new Map();
    const ticked = () => all("#models input:checked").map(box => box.value);
    let isLeaving = false;
    let page = 1;
    let data = {};
    let sent = "";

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
    let userIsKnown;
    const checkedUser = new Promise(resolve => (userIsKnown = resolve));

    function checkUser() {
        const header = document.querySelector("#header .title");
        if (!header) return;
        const [before, now] = [recall("user", ""), header.dataset.user ?? recall("user", "")];
        if (before !== now) remember("user", now);
        if (!before || before === now) return userIsKnown();
        isLeaving = true;
        for (const key of ["ticks", "opened", "draft"]) remember(key, null);
        location.reload();
    }

    // Gradio draws a part by changing the elements that are there, so each may now stand for something else.
    function restore() {
        checkUser();
        const words = (document.getElementById("filter")?.value ?? "").toLowerCase().split(/\s+/).filter(Boolean);
        for (const box of all("#models input")) box.checked = ticks.get(box.value) ?? box.defaultChecked;
        for (const family of all("#models .family")) {
            family.toggleAttribute("hidden", !words.every(word => family.dataset.words.includes(word)));
        }
        for (const entry of all("details[data-key]")) {
            const isSearched = words.length > 0 && entry.matches("#models *");
            entry.toggleAttribute("open", isSearched || opened.has(entry.dataset.key));
        }
        all("details[open] pre[data-source]").forEach(fill);
        if (String(ticked()) !== sent) {
            sent = String(ticked());
            press("redraw");
        }
    }

    function dismissNotices() {
        for (const notice of all(".flash")) notice.hidden = true;
    }

    new MutationObserver(restore).observe(document.documentElement, {
        subtree: true,
        childList: true,
        attributeFilter: ["checked", "value", "hidden", "open", "data-key", "data-source", "data-words", "data-user"],
    });

    document.addEventListener("click", event => {
        const { target } = event;
        if (target.matches("#models input")) remember("ticks", [...ticks.set(target.value, target.checked)]);
        const key = target.closest("summary")?.parentNode.dataset.key;
        if (key) {
            opened.delete(key) || opened.add(key);
            remember("opened", [...opened]);
            event.preventDefault();
            restore();
        }
        const button = event.isTrusted ? target.closest("button") : null;
        if (button) dismissNotices();
        if (button?.dataset.page) {
            page = Number(button.dataset.page);
            press("redraw");
        } else if (button?.dataset.action) {
            data = { ...button.dataset };
            button.closest(".confirm")?.removeAttribute("open");
            press(data.action);
        }
    }, true);

    document.addEventListener("input", ({ target }) => {
        dismissNotices();
        if (target.closest("#query")) page = 1;
        restore();
    });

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

    return {
        client: () => ({ ticked: ticked(), page, data }),
        draft: () => checkedUser.then(() => draft),
        keep: values => void (isLeaving || remember("draft", values)),
        edited: async () => {
            document.getElementById("toml").scrollIntoView({ block: "center" });
            return ["", "", await text(data.source), data.name];
        },
    };
})();
