const { once } = require('node:events');
const { connect, createServer } = require('node:net');
const { freePort } = require('./processes');

/** A TCP proxy on loopback that can lose, hold back and cut what passes through it. */
exports.startProxy = async function startProxy(targetPort) {
  const links = new Set();
  const proxy = {
    port: await freePort(),
    /** Refuses connections while true. */
    down: false,
    /** Sees each chunk from a client. May return 'lose-reply', or 'hold' to keep it back until `deliverHeld()`. */
    onRequest: () => undefined,
    /** Drops all that the server sends while true. */
    mute: false,
    held: [],
    cut() {
      for (const link of links) link.cut();
    },
    async deliverHeld() {
      for (const { upstream, chunk } of proxy.held.splice(0)) {
        upstream.write(chunk);
        await once(upstream, 'data');
        upstream.destroy();
      }
    },
    async stop() {
      proxy.cut();
      for (const { upstream } of proxy.held) upstream.destroy();
      await once(server.close(), 'close');
    },
  };

  const server = createServer({ noDelay: true }, (client) => {
    if (proxy.down) return client.destroy();
    const upstream = connect({ port: targetPort, host: '127.0.0.1', noDelay: true });
    let action;
    const link = {
      cut() {
        links.delete(link);
        client.destroy();
        if (action !== 'hold') upstream.destroy();
      },
    };
    links.add(link);
    client.on('data', (chunk) => {
      action ??= proxy.onRequest(chunk);
      if (action !== 'hold') return upstream.write(chunk);
      proxy.held.push({ upstream, chunk });
      return link.cut();
    });
    upstream.on('data', (chunk) => (action || proxy.mute ? action && link.cut() : client.write(chunk)));
    for (const socket of [client, upstream]) socket.on('error', () => {}).on('close', () => link.cut());
    return undefined;
  });
  await once(server.listen(proxy.port, '127.0.0.1'), 'listening');
  return proxy;
};
