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
    const ticked = () => all("#models input:checked").map(box => box.value);
    let page = 1;
    let data = {};
    let sent = "";

    function filter() {
        const words = (document.getElementById("filter")?.value ?? "").toLowerCase().split(/\s+/).filter(Boolean);
        for (const family of all("#models .family")) {
            family.hidden = !words.every(word => family.dataset.words.includes(word));
        }
        for (const fold of words.length ? all("#models details") : []) fold.open = true;
    }

    function restore() {
        for (const box of all("#models input")) box.checked = ticks.get(box.value) ?? box.checked;
        for (const entry of all("details[data-key]:not([open])")) entry.open = opened.has(entry.dataset.key);
        filter();
        if (String(ticked()) !== sent) {
            sent = String(ticked());
            press("redraw");
        }
    }

    function dismissNotices() {
        for (const notice of all(".flash")) notice.hidden = true;
    }

    async function text(url) {
        const reply = await fetch(url);
        if (!reply.ok) throw new Error(await reply.text());
        return reply.text();
    }

    new MutationObserver(restore).observe(document.documentElement, { childList: true, subtree: true });

    document.addEventListener("input", ({ target }) => {
        dismissNotices();
        if (target.matches("#models input")) {
            remember("ticks", [...ticks.set(target.value, target.checked)]);
        } else if (target.closest("#query")) {
            page = 1;
        }
        restore();
    });

    document.addEventListener("toggle", ({ target }) => {
        if (!target.dataset?.key) return;
        target.open ? opened.add(target.dataset.key) : opened.delete(target.dataset.key);
        remember("opened", [...opened]);
        const shown = target.open && target.querySelector("pre[data-source]");
        if (shown) text(shown.dataset.source).catch(String).then(content => (shown.textContent = content));
    }, true);

    document.addEventListener("click", ({ target, isTrusted }) => {
        const button = target.closest("button");
        if (!button || !isTrusted) return;
        dismissNotices();
        if (button.dataset.page) {
            page = Number(button.dataset.page);
            press("redraw");
        } else if (button.dataset.action) {
            data = { ...button.dataset };
            button.closest(".confirm")?.removeAttribute("open");
            press(data.action);
        }
    }, true);

    // A picture that the Hub could not deliver is asked for again.
    document.addEventListener("error", ({ target }) => {
        if (target.matches?.(".html-container :is(img, video)")) {
            setTimeout(() => target.isConnected && target.setAttribute("src", target.getAttribute("src")), 5000);
        }
    }, true);

    // Not a `gr.Timer`, which stops while its tab is hidden. A button that is disabled ignores the click.
    setInterval(() => press("renew"), 5000);

    return {
        client: () => ({ ticked: ticked(), page, data }),
        draft: () => draft,
        keep: values => remember("draft", values),
        edited: async () => {
            document.getElementById("toml").scrollIntoView({ block: "center" });
            return ["", "", await text(data.source), data.name];
        },
    };
})();
