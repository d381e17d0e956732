from playwright.sync_api import expect

from tests.support.browser import watched_page
from tests.support.shop import shop_world


def test_the_api_page_needs_no_other_host_and_its_examples_work_from_top_to_bottom(
    browser, server, shared_shop
):
    picture = {"name": "ad.png", "mimeType": "image/png", "buffer": shop_world().ads[7].picture()}
    schema, statuses = server.http.get("/openapi.json").json(), {}
    with watched_page(browser, server.url) as page:
        page.goto(f"{server.url}/docs")
        page.get_by_role("button", name="Authorize").first.click()
        page.locator(".auth-container input").fill(shared_shop.key)
        page.get_by_role("button", name="Apply credentials").click()
        page.locator(".close-modal").click()
        operations = page.locator(".opblock")
        expect(operations).to_have_count(sum(map(len, schema["paths"].values())))
        for operation in operations.all():
            (heading := operation.locator(".opblock-summary-control")).click()
            expect(execute := operation.locator("button.execute")).to_be_visible()
            # An optional picture is left out, as someone who only presses Execute would leave it.
            for chooser in operation.locator("tr:has(.required) input[type=file]").all():
                chooser.set_input_files(picture)
            with page.expect_response(lambda response: response.request.resource_type == "fetch") as answer:
                execute.click()
            statuses[answer.value.request.method, answer.value.url.removeprefix(server.url)] = (
                answer.value.status
            )
            heading.click()
    assert {call: status for call, status in statuses.items() if status != 200} == {
        ("GET", "/v1/models/canary"): 409  # none is running
    }
