/** The Cookie header that sends back what these response headers set, if they set any. */
exports.cookiesFrom = (headers) => headers['set-cookie']?.map((cookie) => cookie.split(';')[0]).join('; ');
