"""The console, driven as a person would drive it."""

from playwright.sync_api import expect


class Console:
    def __init__(self, page):
        self.page = page
        self.main, self.results = page.locator("main"), page.locator(".results")

    def connect(self, key):
        self.field("API key").fill(key)
        self.press("Connect")
        expect(self.page.locator("#connect")).to_contain_text("Connected")
        expect(self.page.locator("h1")).to_be_focused()

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def follow(self, name, heading=None):
        self.page.get_by_role("link", name=name, exact=True).click()
        self.expect_heading(heading or name)

    def expect_heading(self, text):
        expect(self.page.locator("h1")).to_have_text(text)

    def look_up(self, ad_id, heading=None):
        self.field("Find an ad by its ID").fill(ad_id)
        self.field("Find an ad by its ID").press("Enter")
        self.expect_heading(heading or ad_id)

    def choose(self, content, name="picture.png"):
        file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
        self.page.locator("input[type=file]").set_input_files(file)

    def figures(self, within=None):
        """The figures that are shown, by name."""
        names, values = ((within or self.main).locator(tag).all_inner_texts() for tag in ("dt", "dd"))
        return dict(zip(names, values, strict=True))

    def expect_mistake(self, field, words):
        """The message must describe that field, and stand next to it."""
        expect(field).to_have_attribute("aria-invalid", "true")
        message = self.page.locator(f"#{field.get_attribute('aria-describedby')}")
        expect(message).to_contain_text(words)
        assert 0 < message.bounding_box()["y"] - field.bounding_box()["y"] < 250

    def offer(self, *offers):
        """Replaces the ranking's candidates with these, each an ad's ID, a bid and how it is paid."""
        while (remove := self.field("Remove this candidate")).count():
            remove.first.click()
        for ad_id, bid, paid in offers:
            self.press("Add a candidate")
            self.field("Ad ID").last.fill(ad_id)
            self.field("Bid").last.fill(bid)
            self.field("Paid").last.select_option(label=paid)

    def rank(self):
        """Gives the rows of the results."""
        self.press("Rank")
        expect(self.results).to_contain_text("Scored by")
        return self.results.locator(".ranked").all()

    def tab_to(self, target):
        """Moves the focus with the Tab key alone, and checks that it can be seen."""
        expect(target).to_be_visible()
        is_ahead = "node => document.activeElement.compareDocumentPosition(node) & 4"
        key = "Tab" if target.evaluate(is_ahead) else "Shift+Tab"
        for _ in range(80):
            if target.evaluate("node => node === document.activeElement"):
                break
            self.page.keyboard.press(key)
        expect(target).to_be_focused(timeout=1)
        expect(target).to_have_css("outline-style", "solid")
