/** A value in localStorage or sessionStorage. Where the browser forbids storage, it lasts as long as the page. */
export function stored(area, name) {
  const key = `abreast.${name}`;
  const attempt = (action) => {
    try {
      return action(window[area]);
    } catch {
      return null;
    }
  };
  let value = attempt((storage) => storage.getItem(key));
  return {
    get: () => value,
    set(next) {
      value = next;
      attempt((storage) => (next === null ? storage.removeItem(key) : storage.setItem(key, next)));
    },
  };
}
