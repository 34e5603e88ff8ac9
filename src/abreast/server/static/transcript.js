// The messages on view, and their scrolling.

import { arrange, byId } from "./dom.js";
import { QuestionView, ReplyView } from "./messages.js";

export class Transcript {
  /** The view follows a growing reply until the reader scrolls up, and again once they are back at the end. */
  following = true;
  #views = new WeakMap();

  constructor(actions) {
    this.actions = actions;
    const scroller = byId("scroller");
    let lastTop = 0;
    scroller.addEventListener("scroll", () => {
      const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
      this.following = atEnd || (this.following && scroller.scrollTop >= lastTop);
      lastTop = scroller.scrollTop;
    });
    const stay = ({ target }) => {
      if (target.matches("summary, .edit, .versions *")) this.following = false;
    };
    scroller.addEventListener("click", stay, { capture: true });
    const follower = new ResizeObserver(() => {
      if (this.following) scroller.scrollTop = scroller.scrollHeight;
    });
    follower.observe(byId("messages"));
    follower.observe(scroller);
  }

  viewOf(message) {
    const View = message.role === "user" ? QuestionView : ReplyView;
    if (!this.#views.has(message)) this.#views.set(message, new View(message, this.actions));
    return this.#views.get(message);
  }

  /** `state` has the reply that is `running`, and the name of the chosen `model`. */
  show(conversation, messages, state) {
    const views = messages.map((message) => this.viewOf(message));
    arrange(byId("messages"), views.map(({ node }) => node));
    byId("messages").classList.toggle("running", Boolean(state.running));
    for (const view of views) {
      view.versions.show(conversation.versionsOf(view.message), view.message);
      view.show(conversation, state);
    }
    if (this.following) byId("scroller").scrollTop = byId("scroller").scrollHeight;
  }
}
