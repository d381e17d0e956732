import hashlib

import pytest
from playwright.sync_api import expect

from tests.support.browser import DESKTOP, PHONE, overflowing
from tests.support.shop import shop_world

PICTURE, OTHER_PICTURE = (shop_world().ads[number].picture() for number in (7, 1))
MARKUP = "console<img src=x onerror=alert(1)>/<b>&amp;?#%"


def record(server, ad_id):
    return server.http.get(f"/v1/ads/{ad_id}").json()


def pixels(image):
    expect(image).to_be_visible()
    return image.screenshot()


def test_the_gallery_pages_through_every_ad_and_filters_them(console, server, shared_shop):
    key = shared_shop.workspace().keys.create("upload", "console & co")[1]
    ids = [f"console-{number:02}" for number in range(30)]
    changes = [{"ad_id": ad_id, "features": {"price": 1}} for ad_id in ids]
    changes += [{"ad_id": ad_id, "status": "paused"} for ad_id in ids[27:]]
    with server.client(key) as advertiser:
        assert advertiser.post("/v1/ads", json={"ads": changes}).json()["refused"] == 0
    names = console.main.locator(".tile strong")
    expect(names).to_have_count(24)
    console.field("Advertiser").fill("console & co")
    console.press("Filter")
    expect(names).to_have_text(ids[:24])
    console.follow("Next", "Ads")
    expect(names).to_have_text(ids[24:])
    expect(console.page.get_by_role("link", name="Next")).to_have_count(0)
    console.follow("Previous", "Ads")
    expect(names).to_have_text(ids[:24])
    console.follow("Paused", "Ads")
    expect(names).to_have_text(ids[27:])
    expect(console.main.locator(".tile .badge")).to_have_text(["Paused"] * 3)
    console.page.go_back()
    expect(names).to_have_text(ids[:24])


def test_a_look_up_shows_the_ads_own_picture_its_features_and_delete(console, server):
    stored = server.upload("console-old", PICTURE, {"price": 3.5, "labels": ["new", "best"]}).json()
    portrait = console.main.locator(".portrait img")
    console.look_up("ad7")
    same_picture = pixels(portrait)
    console.look_up("ad1")
    assert pixels(portrait) != same_picture
    console.choose(OTHER_PICTURE)
    console.look_up("console-old")
    assert pixels(portrait) == same_picture
    expect(console.main.locator(".preview img")).to_have_count(0)
    expect(console.field("price")).to_have_value("3.5")
    expect(console.field("labels")).to_have_value("new|best")
    expect(console.main.locator(".own-ids mark")).to_have_text([*map(str, stored["visual_ids"])])
    expect(console.page.get_by_role("link", name="ad7", exact=True).locator("img")).to_be_visible()

    console.press("Delete")
    console.press("Keep it")
    assert record(server, "console-old")["status"] == "active"
    console.press("Delete")
    console.press("Delete the ad")
    expect(console.main).to_contain_text("console-old was deleted.")
    assert server.http.get("/v1/ads/console-old").status_code == 404


def test_replacing_a_picture_keeps_the_features(console, server):
    before = server.upload("console-kept", PICTURE, {"price": 3, "title": "café"}).json()
    console.look_up("console-kept")
    old_picture = pixels(console.main.locator(".portrait img"))
    console.choose(OTHER_PICTURE)
    assert record(server, "console-kept") == before
    console.press("Save the picture")
    expect(console.main).to_contain_text("The picture was saved.")
    after = record(server, "console-kept")
    assert (after["features"], after["image_sha256"]) == (
        before["features"],
        hashlib.sha256(OTHER_PICTURE).hexdigest(),
    )
    assert pixels(console.main.locator(".portrait img")) != old_picture


def test_saving_features_sends_only_those_that_were_edited(console, server):
    before = server.upload(
        "console-edited", PICTURE, {"price": 3, "title": "two\nlines", "topic": "food"}
    ).json()
    console.look_up("console-edited")
    server.http.patch("/v1/ads/console-edited", json={"features": {"slogan": "set meanwhile"}})
    for name, typed in {"price": "1,50", "topic": "", "labels": "new | best"}.items():
        console.field(name).fill(typed)
    console.press("Save the features")
    expect(console.main).to_contain_text("The features were saved.")
    after = record(server, "console-edited")
    assert after["image_sha256"] == before["image_sha256"]
    assert after["features"] == {
        "price": 1.5,
        "title": "two\nlines",
        "labels": ["new", "best"],
        "slogan": "set meanwhile",
    }


def test_an_ad_is_paused_and_resumed_and_its_page_follows_the_server(console, server):
    server.upload("console-run", PICTURE)
    console.look_up("console-run")
    assert console.figures() == {"Impressions": "0", "Clicks": "0", "CTR": "–", "Live correction": "×1.00"}
    requests = [server.score(["console-run"], f"console{number}")["request_id"] for number in range(4)]
    events = [("impression", each) for each in requests] + [("click", requests[0])]
    events = [{"type": kind, "request_id": each, "ad_id": "console-run"} for kind, each in events]
    server.http.post("/v1/events", json={"events": events})
    server.http.patch("/v1/ads/console-run", json={"features": {"price": 8}})
    expect(console.field("price")).to_have_value("8")
    expect(console.main.locator("dd")).to_have_text(["4", "1", "25.0%", "×1.00"])
    console.press("Pause")
    expect(console.main.locator(".state")).to_have_text("Paused")
    assert server.score(["console-run"])["paused_ads"] == ["console-run"]
    console.press("Resume")
    expect(console.main.locator(".state")).to_have_text("Active")
    assert server.score(["console-run"])["paused_ads"] == []


def test_enter_after_choosing_a_file_and_typing_an_id_only_looks_it_up(console, server):
    before = record(server, "ad2")
    console.follow("New ad")
    console.choose(PICTURE)
    console.field("Ad ID").fill("console-typed")
    console.field("Ad ID").press("Enter")
    expect(console.main).to_contain_text("None of your ads has this ID.")
    assert server.http.get("/v1/ads/console-typed").status_code == 404
    console.field("Ad ID").fill("ad2")
    console.press("Create the ad")
    console.expect_mistake(console.field("Ad ID"), "has this ID already")
    console.follow("open it", "ad2")
    assert record(server, "ad2")["image_sha256"] == before["image_sha256"]


def test_choosing_another_file_keeps_the_id_before_and_after_the_upload(console, server):
    console.follow("New ad")
    dropped = console.page.evaluate_handle(
        """bytes => {
            const dropped = new DataTransfer();
            dropped.items.add(new File([new Uint8Array(bytes)], "console-first.png"));
            return dropped;
        }""",
        list(PICTURE),
    )
    console.page.dispatch_event("h1", "drop", {"dataTransfer": dropped})
    expect(console.main.locator(".preview img")).to_be_visible()
    console.choose(PICTURE, "console-second.png")
    expect(console.field("Ad ID")).to_have_value("console-first")
    console.field("price").fill("12.5")
    console.press("Create the ad")
    console.expect_heading("console-first")
    console.choose(OTHER_PICTURE, "console-third.png")
    console.press("Save the picture")
    expect(console.main).to_contain_text("The picture was saved.")
    ads = server.http.get("/v1/ads?after=console").json()["ads"]
    made = {ad["ad_id"]: ad["features"] for ad in ads if ad["ad_id"].startswith("console")}
    assert made == {"console-first": {"price": 12.5}}


def test_a_failed_look_up_takes_the_last_ad_away(console):
    for ad_id in ("console-missing", "   "):
        console.look_up("ad7")
        console.look_up(ad_id, "No such ad")
        expect(console.main.locator("img, dd, button")).to_have_count(0)
    console.expect_mistake(console.field("Find an ad by its ID"), "Spaces alone are not one")


def test_each_mistake_in_a_new_ad_is_explained_beside_its_field(console, server):
    def refused(label, words):
        console.press("Create the ad")
        console.expect_mistake(console.field(label), words)
        expect(console.main.locator(".mistake")).to_have_count(1)

    console.follow("New ad")
    console.field("Ad ID").fill("   ")
    refused("Ad ID", "Spaces alone are not one")
    console.field("Ad ID").fill("console-wrong")
    console.choose(b"%PDF-1.7\n", "flyer.pdf")
    refused("Picture", "This file is not a picture.")
    console.choose(PICTURE[:200])
    refused("Picture", "damaged or cut short")
    console.choose(PICTURE)
    console.field("price").fill("cheap")
    refused("price", "Enter a number")
    console.field("price").fill("1e99")
    refused("price", "This number is too large.")
    console.field("price").fill("")
    console.field("Another feature's name").fill("colour")
    console.press("Add")
    console.field("colour").fill("red")
    refused("colour", "No model has a feature of this name")
    assert server.http.get("/v1/ads/console-wrong").status_code == 404


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_users_text_stays_text_and_inside_the_window(console):
    def check(where):
        expect(console.main.locator(where).filter(has_text=ad_id).first).to_be_visible()
        assert console.page.locator("b, img[src=x]").count() == 0
        assert not overflowing(console.page)

    console.follow("New ad")
    console.choose(PICTURE)
    console.field("Ad ID").fill(ad_id := MARKUP.ljust(256, "w"))
    assert not overflowing(console.page)
    console.press("Create the ad")
    check("h1")
    console.follow("Rank it", "Ranking")
    console.rank()
    check(".ranked")
    console.look_up("ad7")
    check(".tile")
    console.page.goto(console.page.url.partition("#")[0] + "#ads?after=console")
    console.expect_heading("Ads")
    check(".tile")


def test_an_ad_is_made_paused_ranked_and_deleted_with_the_keyboard_alone(console, server, shared_shop):
    page, keyboard = console.page, console.page.keyboard

    def activate(role, name):
        console.tab_to(page.get_by_role(role, name=name, exact=True))
        keyboard.press("Enter")

    page.reload()
    expect(console.field("API key")).to_be_focused()
    keyboard.type(f"{shared_shop.key}\n")
    activate("link", "New ad")
    console.tab_to(console.field("Picture"))
    with page.expect_file_chooser() as chooser:
        keyboard.press("Space")
    chooser.value.set_files({"name": "console-keys.png", "mimeType": "image/png", "buffer": PICTURE})
    activate("button", "Create the ad")
    expect(page.get_by_role("heading", name="console-keys", exact=True)).to_be_focused()
    activate("button", "Pause")
    expect(page.get_by_role("button", name="Resume")).to_be_focused()
    assert record(server, "console-keys")["status"] == "paused"
    expect(console.main.locator(".tile").first).to_be_visible()
    activate("link", "Rank it")
    activate("button", "Rank")
    console.tab_to(page.get_by_text("Why this score?").last)
    keyboard.press("Enter")
    expect(console.results.locator("table").last).to_be_visible()
    activate("link", "Models")
    activate("link", f"Training report of {shared_shop.live}")
    console.expect_heading(shared_shop.live)
    console.tab_to(console.field("Find an ad by its ID"))
    keyboard.type("console-keys\n")
    activate("button", "Delete")
    expect(page.get_by_role("button", name="Keep it")).to_be_focused()
    activate("button", "Delete the ad")
    expect(console.main).to_contain_text("console-keys was deleted.")
    assert server.http.get("/v1/ads/console-keys").status_code == 404
