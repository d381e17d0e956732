from playwright.sync_api import expect

from tests.support.browser import watched_page
from tests.support.console import Console
from tests.support.processes import Server
from tests.support.shop import shop_world


def test_the_key_is_kept_in_no_url_and_no_storage(console, server):
    console.look_up("ad7")
    assert console.page.url == f"{server.url}/#ad?id=ad7"
    assert console.page.context.storage_state() == {"cookies": [], "origins": []}
    assert console.page.evaluate("sessionStorage.length") == 0


def test_a_link_to_an_ad_outlasts_a_reload(console, shared_shop):
    console.look_up("ad7")
    console.page.reload()
    console.expect_heading("Connect with a key")
    console.connect(shared_shop.key)
    console.expect_heading("ad7")


def test_changing_the_key_takes_away_all_that_the_last_one_showed(console, shared_shop):
    console.follow("Ranking")
    console.field("User ID").fill("u3")
    console.rank()
    console.field("API key").fill("sr_wrong")
    console.expect_heading("Connect with a key")
    console.press("Connect")
    console.expect_mistake(console.field("API key"), "This key is not valid here.")
    console.connect(shared_shop.key)
    expect(console.field("User ID")).to_have_value("")
    expect(console.results.locator(".ranked")).to_have_count(0)


def test_a_revoked_key_is_said_to_be_so_beside_its_field(console, shared_shop):
    record, key = (keys := shared_shop.workspace().keys).create("admin")
    console.connect(key)
    keys.revoke(record.id)
    console.expect_mistake(console.field("API key"), "mistyped, or revoked")
    console.expect_heading("Connect with a key")
    expect(console.page.locator("body")).not_to_contain_text("Connected")


def test_an_advertiser_sees_and_changes_only_their_own_ads(console, server, shared_shop):
    console.connect(shared_shop.workspace().keys.create("upload", "console")[1])
    expect(console.main).to_contain_text("There are no ads yet.")
    console.look_up("ad7", "No such ad")
    console.follow("create it", "New ad")
    console.choose(shop_world().ads[7].picture())
    console.press("Create the ad")
    console.expect_mistake(console.field("Ad ID"), "belongs to someone else")
    console.field("Ad ID").fill("console-own")
    console.field("Another feature's name").fill("price")
    console.field("Another feature's name").press("Enter")
    console.field("price").fill("4")
    console.press("Create the ad")
    expect(console.main).to_contain_text("None of your other ads shares one.")
    assert server.http.get("/v1/ads/console-own").json()["features"] == {"price": "4"}
    console.follow("Ads")
    expect(console.main.locator(".tile strong")).to_have_text(["console-own"])
    for page in ("Ranking", "Models"):
        console.follow(page, "Not for this key")
        expect(console.main).to_contain_text("scope score")


def test_a_score_key_ranks_and_is_told_why_it_sees_no_ads(console, shared_shop):
    console.connect(shared_shop.workspace().keys.create("score")[1])
    console.field("Ad ID").fill("ad1")
    assert len(console.rank()) == 1
    console.follow("Ads", "Not for this key")
    expect(console.main).to_contain_text("scope upload")


def test_a_workspace_without_a_model_says_what_to_do(browser, workspace):
    key = workspace.keys.create("admin")[1]
    server = Server(workspace.folder, key)
    try:
        with watched_page(browser, server.wait().url) as page:
            (console := Console(page)).connect(key)
            expect(console.main).to_contain_text("There are no ads yet.")
            console.follow("Models")
            expect(console.main).to_contain_text("There are no models yet.")
            console.follow("Ranking")
            console.field("Ad ID").fill("a1")
            console.press("Rank")
            expect(console.main).to_contain_text("No model is live yet.")
    finally:
        server.stop()


def test_a_server_that_does_not_answer_can_be_tried_again(console):
    console.page.route("**/v1/**", lambda route: route.abort())
    console.look_up("ad7", "This page did not load")
    expect(console.main).to_contain_text("The server did not answer.")
    console.page.unroute("**/v1/**")
    console.press("Try again")
    console.expect_heading("ad7")
