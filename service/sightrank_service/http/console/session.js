// What the key may do, and which models are deployed.

import { call, getUnless } from "./api.js";

export class Session {
  /** No route tells a key's scope, so each scope is tried with a read. */
  static async open() {
    const session = new Session();
    const [page] = await Promise.all([getUnless(403, "ads?limit=1"), session.readModels()]);
    session.managesAds = page !== null;
    return session;
  }

  managesAds = false;
  scores = true;
  models = null;

  /** Reads the deployed models, and says whether they or their shares have changed. */
  async readModels() {
    const deployed = () => [this.models?.live.id, this.models?.canary?.id, this.models?.canary?.share].join();
    const before = deployed();
    try {
      if (this.scores) this.models = await call("GET", "models");
    } catch (error) {
      if (error.status !== 403 && error.status !== 409) throw error;
      this.scores = error.status === 409;
    }
    return deployed() !== before;
  }

  /** The type of each of a side's features, by name. Only a key that may score can know them. */
  featureTypes(side) {
    const features = Object.entries({ ...this.models?.canary?.features, ...this.models?.live.features });
    return new Map(features.filter(([, each]) => each.side === side).map(([name, each]) => [name, each.type]));
  }
}
